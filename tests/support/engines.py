"""Driving the engine directly."""

from bisect import bisect_left
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.cache.budget import Budget, PoolSizes
from prefixq_engine.engine import Engine
from prefixq_engine.models.loading import load_model
from prefixq_engine.numerics import FLOAT32
from prefixq_engine.request import Request
from prefixq_engine.settings import EngineSettings, StepLimits
from prefixq_engine.state.kinds import total_needs
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights.gguf_file import read_gguf

SHARED = Path(__file__).parents[3] / "shared"
DTYPE = "float32"
SIXTEEN_BITS = 0.003
"""What keys and values of 16 bits add to `rounding_error`, at most."""
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no reference files beside the checkout")


def load(path, cache_memory=64 << 20, reuse=True, pools=None, dtype=None, device="auto", threads=1, **limits):
    """`pools` overrules the budget, with room for so many tokens and so many snapshots or running sequences."""
    settings = EngineSettings(cache_memory, threads, reuse, StepLimits(**limits), dtype or DTYPE, device)
    engine = Engine(read_gguf(path), settings)
    if pools:
        needs = needs_of(path)
        sizes = PoolSizes(pools[0], pools[1] * needs.reach if needs.rolling_bytes else 0)
        engine._runner.budget.divide = lambda _: sizes
    return engine


def load_ahead(path, **options):
    """An engine on the CPU's kernels that launches a step before it finishes the last, as a GPU's does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backend, "asynchronous", True)
        engine = load(path, dtype="auto", **options)
    poison(engine)
    return engine


def request(key, prompt, max_tokens=4, **options):
    return Request(key, as_tokens(prompt), max_tokens, **{"ignore_eos": True, "logprobs": 0} | options)


def complete(engine, requests):
    engine.submit(requests)
    done = {}
    while len(engine):
        done |= {outcome.key: outcome for outcome in engine.step()}
    return [done[key] for each in requests for key in each.keys]


def logprobs(completion):
    return [entry.chosen for entry in completion.logprobs]


def assert_same_answer(completion, expected, tolerance=1e-3):
    """Bit for bit, unless both are from float32."""
    assert completion.tokens == expected.tokens
    if expected.numerics == FLOAT32.name():
        assert logprobs(completion) == pytest.approx(logprobs(expected), abs=tolerance)
    else:
        assert completion.logprobs == expected.logprobs
    assert completion.numerics == expected.numerics


def rounding_error(path, requests, answers):
    """The mean distance of their logprobs from those that the CPU gives the same tokens in float32, from cold."""
    whole = [
        request(key, [*each.prompt, *answer.tokens], 0, score_prompt=True)
        for key, (each, answer) in enumerate(zip(requests, answers, strict=True))
    ]
    exact = complete(load(path, reuse=False, dtype="float32", device="cpu"), whole)
    pairs = (zip(a.logprobs[::-1], b.prompt_logprobs[::-1], strict=False) for a, b in zip(answers, exact, strict=True))
    return np.mean([abs(ours.chosen - theirs.chosen) for pair in pairs for ours, theirs in pair])


def assert_no_leak(cache):
    """With nothing running, every slot is free or in the tree once, and all of the tree can be evicted."""
    held = [slot for node in cache.tree.nodes() for slot in node.slots.tolist()]
    assert sorted(held) == cache.pool.references.nonzero()[0].tolist()
    assert cache.pool.free + len(held) == cache.pool.capacity
    assert cache.tree.evictable == len(held)
    assert not any(node.pins for node in cache.tree.nodes())
    assert not cache.expected
    if cache.rolling:
        cache.settle()
        pool, snapshots = cache.rolling.pool, cache.rolling.snapshots.by_node
        assert set(snapshots) == {node for node in cache.tree.nodes() if node.has_snapshot}
        kept = [slot for snapshot in snapshots.values() for slot in snapshot.slots.tolist()]
        assert np.bincount(np.array(kept, int), minlength=pool.capacity).tolist() == pool.references.tolist()
        assert pool.free == pool.capacity - len(set(kept))


def poison(engine):
    """Makes it show if a slot is read that was never written."""
    for pool in engine._runner.state.key_values.values():
        pool.keys.fill_(torch.nan)
    for pool in engine._runner.state.recurrent.values():
        pool.tails[:-1], pool.matrices[:-1] = torch.nan, torch.nan


@cache
def needs_of(path, key_bytes=4):
    return total_needs(load_model(read_gguf(path), ReferenceBackend()).state_kinds.values(), key_bytes)


def least_memory(path, enough, dtype=None):
    """The smallest `--cache-memory` whose budget is `enough`."""
    needs = needs_of(path, 4 if (dtype or DTYPE) == "float32" else 2)
    return bisect_left(range(1 << 40), True, key=lambda memory: enough(Budget(memory, needs, 1 << 20)))


def computed(request, completion):
    return len(request.prompt) - completion.cached_tokens


def random_prompts(random, count, vocabulary, longest_branch):
    """A random tree, with repeats, strict prefixes, one-token prompts and forks at any depth."""
    prompts = []
    while len(prompts) < count:
        parent = random.choice(prompts) if prompts and random.random() < 0.85 else []
        kept = random.choice([len(parent), random.randint(0, len(parent))])
        added = random.choice([0, 1, random.randint(1, 8), random.randint(1, longest_branch)])
        if prompt := parent[:kept] + [random.randrange(vocabulary) for _ in range(added)]:
            prompts.append(prompt)
    return prompts


def trie_size(prompts):
    root, nodes = {}, 0
    for prompt in prompts:
        node = root
        for token in prompt:
            nodes += token not in node
            node = node.setdefault(token, {})
    return nodes
