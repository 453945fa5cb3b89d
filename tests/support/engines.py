"""Driving the engine directly."""

from pathlib import Path

import pytest

from prefixq_engine.engine import Engine
from prefixq_engine.planning.scheduler import StepLimits
from prefixq_engine.request import Request
from prefixq_engine.settings import EngineSettings
from prefixq_engine.tokens import as_tokens
from prefixq_engine.weights.gguf_file import read_gguf

SHARED = Path(__file__).parents[3] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no reference files beside the checkout")


def load(path, cache_memory=64 << 20, reuse=True, **limits):
    return Engine(read_gguf(path), EngineSettings(cache_memory, reuse=reuse, limits=StepLimits(**limits)))


def request(key, prompt, max_tokens=4, **options):
    return Request(key, as_tokens(prompt), max_tokens, **{"ignore_eos": True, "logprobs": 0} | options)


def complete(engine, requests):
    engine.submit(requests)
    done = {}
    while len(engine):
        done |= {outcome.key: outcome for outcome in engine.step()}
    return [done[each.key] for each in requests]


def logprobs(completion):
    return [entry.chosen for entry in completion.logprobs]


def assert_same_answer(completion, expected, tolerance=1e-3):
    assert completion.tokens == expected.tokens
    assert logprobs(completion) == pytest.approx(logprobs(expected), abs=tolerance)


def assert_no_leak(cache):
    """With nothing running, every slot is free or in the tree once, and all of the tree can be evicted."""
    held = [slot for node in cache.tree.nodes() for slot in node.slots.tolist()]
    assert sorted(held) == cache.pool.references.nonzero()[0].tolist()
    assert cache.pool.free + len(held) == cache.pool.capacity
    assert cache.tree.evictable == len(held)
    assert not any(node.pins for node in cache.tree.nodes())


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
