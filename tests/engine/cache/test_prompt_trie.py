import random
from collections import Counter

import pytest

from prefixq_engine.cache.prompt_trie import PromptTrie
from prefixq_engine.tokens import as_tokens, common_length
from tests.support.engines import random_prompts, trie_size


@pytest.mark.parametrize("seed", range(10))
def test_forks_are_the_common_lengths_with_the_prompts_that_are_present(seed):
    rng, trie, present = random.Random(seed), PromptTrie(), []
    prompts = [as_tokens(prompt) for prompt in [[], *random_prompts(rng, 30, vocabulary=3, longest_branch=12)]]
    for _ in range(100):
        if present and rng.random() < 0.45:
            trie.remove(present.pop(rng.randrange(len(present)))[1])
        else:
            present.append((prompt := rng.choice(prompts), trie.add("", prompt)))
        asked = rng.choice(prompts)
        lengths = [(common_length(asked, prompt), len(prompt)) for prompt, _ in present]
        leaving, diverging = Counter(at for at, _ in lengths), Counter(at for at, whole in lengths if at < whole)
        assert list(trie.forks("", asked)) == [(at, leaving[at], diverging[at]) for at in sorted(leaving)]
        assert trie.size == trie_size([prompt.tolist() for prompt, _ in present])
        assert not list(trie.forks("other", asked))
