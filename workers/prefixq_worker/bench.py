"""Timed runs of the engine, each from a known state of the cache, with the token counts checked against that state."""

import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from prefixq.store.database import Database, default_url
from prefixq_engine.analysis.optimum import optimum_tokens
from prefixq_engine.engine import Engine
from prefixq_engine.request import Completion, Failure, Request
from prefixq_engine.tokens import as_tokens
from prefixq_worker.inference.checkpoint_store import CheckpointSettings, CheckpointStore

NEVER = 1 << 30
VERIFIED_ALTERNATIVES = 5


class BenchError(Exception):
    """A run would not measure what its mode says."""


@dataclass(frozen=True)
class Iteration:
    seconds: float
    prefill_tokens: int
    cached_tokens: int
    restored_tokens: int
    generated_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None
    """A step that does both has its time divided by rows. An answer's first token comes from its prefill."""
    first_token_seconds: float
    """The median over the requests, which all arrive at the start."""


@dataclass(frozen=True)
class Verification:
    numerics: str
    repeatable: bool
    """Whether these numerics promise identical answers."""
    answers: int
    identical: int
    """The answers whose tokens, logprobs and embeddings are the same in all modes, bit for bit."""
    same_tokens: int
    runs: dict[str, Iteration]
    """By mode."""


def sample_requests(engine: Engine, context_length: int) -> list[Request]:
    """Eight prompts of random tokens, which share 768 of their 800, with answers of 16."""
    rng, tokenizer = random.Random(0), engine.tokenizer
    ordinary = [token for token in range(min(len(tokenizer), 2000)) if tokenizer.visible(token)]
    prefix = rng.choices(ordinary, k=max(0, min(768, min(context_length, engine.capacity) - 48)))
    prompts = [[*prefix, ordinary[key], *rng.choices(ordinary, k=31)] for key in range(8)]
    return [Request(key, as_tokens(prompt), 16, ignore_eos=True) for key, prompt in enumerate(prompts)]


def iterations(
    engine: Engine, requests: list[Request], mode: str, count: int, fingerprint: str, store: CheckpointSettings | None
) -> Iterator[Iteration]:
    """Times `count` runs. Raises BenchError if the token counts don't fit the mode: cold, shared or restored."""
    optimum = optimum_tokens((None if mode == "cold" else request.salt, request.prompt) for request in requests)
    prefills = set()
    for iteration, _ in _runs(engine, requests, mode, count, fingerprint, store, timed=True):
        _check_store(engine)
        prefills.add(iteration.prefill_tokens)
        if mode == "restored" and not iteration.restored_tokens:
            raise BenchError("nothing was restored; give prompts of 64 tokens or more, and a store that works")
        if mode != "restored" and (iteration.prefill_tokens < (optimum or 0) or len(prefills) > 1):
            raise BenchError(f"{iteration.prefill_tokens:,} tokens were prefilled, which doesn't fit an empty cache")
        yield iteration


def verify(engine: Engine, requests: list[Request], fingerprint: str, store: CheckpointSettings | None) -> Verification:
    """Runs the requests once in each mode, with logprobs, and compares the answers. Sampled ones need seeds."""
    requests = [replace(request, logprobs=max(request.logprobs or 0, VERIFIED_ALTERNATIVES)) for request in requests]
    runs = {}
    versions = defaultdict(list)
    for mode in ("cold", "shared", "restored"):
        [(runs[mode], completions)] = _runs(engine, requests, mode, 1, fingerprint, store, timed=False)
        for completion in completions:
            versions[completion.key].append(completion)

    def agreeing(part: Callable[[Completion], object]) -> int:
        return sum(all(part(other) == part(cold) for other in others) for cold, *others in versions.values())

    return Verification(
        numerics=engine.backend.numerics.name(),
        repeatable=engine.backend.numerics.repeatable,
        answers=len(versions),
        identical=agreeing(attrgetter("tokens", "logprobs", "prompt_logprobs", "choice_logprobs", "embedding")),
        same_tokens=agreeing(attrgetter("tokens")),
        runs=runs,
    )


def _runs(
    engine: Engine,
    requests: list[Request],
    mode: str,
    count: int,
    fingerprint: str,
    store: CheckpointSettings | None,
    *,
    timed: bool,
) -> Iterator[tuple[Iteration, list[Completion]]]:
    """Each starts with nothing in memory. Without a URL, the `store` is in a temporary folder."""
    store = store or CheckpointSettings("")
    if mode == "cold":
        requests = [replace(request, salt=None) for request in requests]
    with ExitStack() as stack:
        if mode == "restored":
            engine.reset()
            own_store = stack.enter_context(_own_store(store))
            _fill(own_store, engine, requests, fingerprint, store.least_tokens, complete=timed)
        for _ in range(count):
            engine.reset()
            yield _timed(engine, requests)


@contextmanager
def _own_store(settings: CheckpointSettings) -> Iterator[CheckpointStore]:
    """It has a database of its own, and so a part of its own in any store."""
    with tempfile.TemporaryDirectory() as folder:
        database = Database(default_url(Path(folder)))
        database.migrate()
        store = CheckpointStore(database, replace(settings, url=settings.url or folder))
        try:
            yield store
        finally:
            store.destroy()


def _fill(
    store: CheckpointStore, engine: Engine, requests: list[Request], fingerprint: str, least: int, *, complete: bool
) -> None:
    """With what a worker would persist or, if that is nothing, the whole prompts. If `complete`, no write may fail."""
    twice = [replace(request, key=key, n=1) for key, request in enumerate(requests * 2)]
    for batch, least_tokens in ((requests, least), (twice, 32)):
        if not store.rows():
            _use_store(engine, store, fingerprint, least_tokens)
            _timed(engine, [replace(request, max_tokens=min(1, request.max_tokens)) for request in batch])
            engine.flush()
            if complete:
                _check_store(engine)
    _use_store(engine, store, fingerprint, NEVER)


def _use_store(engine: Engine, store: CheckpointStore, fingerprint: str, least_tokens: int) -> None:
    """A GPU would otherwise skip the checkpoints that do not pay."""
    engine.use_store(store, fingerprint, least_tokens)
    assert engine.checkpoints is not None
    engine.checkpoints.skip_nothing()


def _check_store(engine: Engine) -> None:
    for (direction, outcome), count in engine.checkpoints.stats.outcomes.items() if engine.checkpoints else ():
        if count and outcome != "ok":
            raise BenchError(f"a checkpoint {direction} ended as {outcome!r}, so not all would be restored; see above")


def _timed(engine: Engine, requests: list[Request]) -> tuple[Iteration, list[Completion]]:
    done: list[Completion] = []
    prefill_seconds = decode_seconds = 0.0
    useful_rows_before = engine.computed_tokens - engine.discarded_tokens
    start = time.monotonic()
    engine.submit(requests)
    while len(engine):
        rows_before, decoded_before = engine.computed_tokens, engine.decoded_tokens
        step_start = time.monotonic()
        for outcome in engine.step():
            if isinstance(outcome, Failure):
                raise BenchError(outcome.message)
            done.append(outcome)
        if rows := engine.computed_tokens - rows_before:
            step_seconds = time.monotonic() - step_start
            decode_share = (engine.decoded_tokens - decoded_before) / rows
            decode_seconds += step_seconds * decode_share
            prefill_seconds += step_seconds * (1 - decode_share)
    seconds = time.monotonic() - start

    generated = sum(len(each.tokens) for each in done)
    cached = sum(each.cached_tokens for each in done if each.index == 0)  # A prompt counts for its first answer.
    prefilled = sum(len(request.prompt) for request in requests) - cached
    decoded = generated - sum(bool(each.tokens) for each in done)
    weighed = sum(each.computed_choice_tokens for each in done)
    if engine.computed_tokens - engine.discarded_tokens - useful_rows_before != prefilled + decoded + weighed:
        raise BenchError("the token counts are not those that the model ran")
    iteration = Iteration(
        seconds=seconds,
        prefill_tokens=prefilled,
        cached_tokens=cached,
        restored_tokens=sum(each.restored_tokens for each in done),
        generated_tokens=generated,
        prefill_tokens_per_second=prefilled / prefill_seconds,
        decode_tokens_per_second=decoded / decode_seconds if decode_seconds else None,
        first_token_seconds=statistics.median(each.first_token_at for each in done) - start,
    )
    return iteration, done
