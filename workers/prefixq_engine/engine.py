"""The engine's one loop: plan a step, run the model, sample, and hand back what has finished."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.selection import choose_backend
from prefixq_engine.checkpoints.checkpoints import Checkpoints
from prefixq_engine.checkpoints.store import Store
from prefixq_engine.errors import PromptError
from prefixq_engine.health import Probe, rehearsal_requests
from prefixq_engine.models.outline import check_loadable
from prefixq_engine.request import Completion, Failure, Request
from prefixq_engine.runner import Runner
from prefixq_engine.sampling.open_answers import OpenAnswers
from prefixq_engine.settings import EngineSettings, StepLimits
from prefixq_engine.steps import Steps
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens
from prefixq_engine.weights.gguf_file import GGUFFile


class Engine:
    """Not thread-safe. After `step` raises, the cache may name state that was never written: call `reset`."""

    def __init__(self, file: GGUFFile, settings: EngineSettings, *, backend: Backend | None = None) -> None:
        """Loads the model. Raises ModelError if it is not supported or does not fit.

        `backend` is for simulations. It replaces the one that the settings choose.
        """
        check_loadable(file)
        self.backend = backend or choose_backend(file, settings)
        self.tokenizer = Tokenizer(file.metadata)
        self._reuse = settings.reuse
        self._runner = Runner(file, self.backend, settings)
        self.capacity = self._runner.budget.capacity
        """The most tokens, prompt and answer together, that one request may have."""
        self.cache = self._runner.scheduler.cache
        self._scheduler = self._runner.scheduler
        self._answers = OpenAnswers(self.tokenizer, self.backend, self._scheduler, self._runner.limits.sequences)
        self._steps = Steps(self._runner, self._answers, ahead=self.backend.asynchronous)
        self._probe = Probe(self._runner.model)

    def submit(self, requests: Sequence[Request], queued: Iterable[tuple[str, Tokens]] = ()) -> None:
        """Requests that are submitted together run in the order of their prefix tree.

        `queued` are salts and prompts of related requests that will come later, so that their forks get snapshots now.
        Raises ValueError for a request that is empty or too long, and PromptError if `check` would.
        """
        for request in requests:
            if not request.fits(self.capacity):
                raise ValueError(f"request {request.key} is empty, or exceeds {self.capacity} tokens")
            self._check_dimensions(request)
        if not self._reuse:
            requests = [replace(request, salt=None) for request in requests]
        sequences = self._answers.add(requests)
        if sequences:
            self._scheduler.announce(queued, until=sequences)
        self._runner.fit(sequences)
        if self.checkpoints:
            pairs = zip(requests, sequences, strict=True)
            self.checkpoints.add(sequence for request, sequence in pairs if request.uses_checkpoints)

    def cancel(self, keys: Iterable[int]) -> None:
        """Takes the keys of answers. Those that have ended, or have not yet forked, are ignored."""
        keys = list(keys)
        self._answers.cancel(keys)
        if self.checkpoints:
            self.checkpoints.remove(keys)

    def cancel_requests(self, request_keys: Iterable[int]) -> None:
        """Cancels all unfinished answers of these requests. Unknown keys are ignored."""
        cancelled = set(request_keys)
        self.cancel(answer.key for answer in self._answers.by_key.values() if answer.request.key in cancelled)

    @torch.inference_mode()
    def step(self) -> list[Completion | Failure]:
        """Runs one step, and returns the answers that ended in it. On a GPU, the next is then under way already."""
        return self._steps.advance()

    def reset(self) -> None:
        """Forgets all requests, and all that is cached."""
        self._steps.abandon()
        self._scheduler.rewind()
        self.cancel(answer.key for answer in self._answers.by_key.values())
        self._scheduler.forget_history()
        self._runner.empty_cache()

    def check(self, request: Request) -> None:
        """Raises PromptError if the request's grammar cannot be enforced, or the model lacks its `dimensions`."""
        self._check_dimensions(request)
        if request.grammar:
            self._answers.check(request.grammar)

    def _check_dimensions(self, request: Request) -> None:
        width = self._runner.model.width
        if request.dimensions is not None and not 1 <= request.dimensions <= width:
            problem = f"'dimensions' is {request.dimensions:,}, but this model's embeddings have {width:,}."
            raise PromptError(f"{problem} Give 1 to {width:,}, or leave it out.", "invalid_value")

    def discard(self, request: Request, completion: Completion) -> None:
        """Counts an answer that nobody will get as work in vain."""
        self._answers.discard(request, completion)

    def use_store(self, store: Store, fingerprint: str, least_tokens: int = 512, *, inexact: bool = False) -> None:
        """Keeps checkpoints of the prefixes that save `least_tokens` or more. `fingerprint` is the model's.

        With `inexact`, checkpoints of other numerics are restored too. What descends from them is never stored.
        """
        numerics = self.backend.numerics
        self._runner.attach(Checkpoints(store, self._scheduler, fingerprint, numerics, least_tokens, inexact))

    def flush(self, alive: Callable[[], None] = lambda: None) -> None:
        """Waits until pending checkpoints are written. Calls `alive` every second meanwhile."""
        if self.checkpoints:
            self.checkpoints.flush(alive)

    def healthy(self) -> bool:
        """Whether the model answers a fixed prompt as it did the first time. See `Probe`."""
        return self._probe.passes()

    def rehearse(self) -> bool:
        """Runs made-up requests in steps of full size, and returns whether none failed. The engine must be idle."""
        requests = rehearsal_requests(self.capacity)
        self.submit(requests)
        outcomes = []
        while len(self):
            outcomes += self.step()
        completions = [outcome for outcome in outcomes if isinstance(outcome, Completion)]
        for completion in completions:
            self.discard(requests[completion.key], completion)
        return len(completions) == len(requests)

    # What the engine reports of itself.

    def __len__(self) -> int:
        """The unfinished answers. A request counts as one until its prompt is computed, and each probe as one."""
        return len(self._answers.by_key)

    @property
    def running(self) -> int:
        return len(self._scheduler.running)

    @property
    def limits(self) -> StepLimits:
        return self._runner.limits

    @property
    def started(self) -> list[int]:
        """The keys of the unfinished answers that have been in a step."""
        return list(dict.fromkeys(answer.key for answer in self._answers.by_key.values() if answer.owner.started_at))

    def waiting_at(self, priority: int) -> list[int]:
        """The keys of the answers that wait at this priority or a higher one, in their order."""
        waiting = (sequence for sequence in self._scheduler.waiting if sequence.priority >= priority)
        return list(dict.fromkeys(self._answers.by_key[sequence.key].key for sequence in waiting))

    def waiting_requests(self) -> list[int]:
        """For each answer that waits for its turn, the key of its request."""
        return [self._answers.by_key[sequence.key].request.key for sequence in self._scheduler.waiting]

    def tokens_left(self) -> int:
        """A rough estimate of the tokens that the unfinished answers have yet to compute."""
        return self._scheduler.tokens_left()

    def memory_use(self) -> dict[str, tuple[int, int]]:
        """For each kind of state: the bytes in use, and the bytes that there are. Any thread may ask."""
        return self.cache.memory_use()

    @property
    def checkpoints(self) -> Checkpoints | None:
        return self._runner.checkpoints

    @property
    def computed_tokens(self) -> int:
        """The rows that went through the model."""
        return self._runner.computed_tokens

    @property
    def decoded_tokens(self) -> int:
        """Those of them that were an answer's newest token."""
        return self._runner.decoded_tokens

    @property
    def discarded_tokens(self) -> int:
        """Those that no completion accounts for: redone, cancelled, or launched behind an answer's end."""
        return self._answers.discarded_tokens

    @property
    def steps(self) -> int:
        """The steps that were launched."""
        return self._runner.steps

    @property
    def graph_steps(self) -> int:
        """Those of them that ran as a graph."""
        return self._runner.graph_steps
