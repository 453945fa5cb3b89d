"""Models whose state cannot be rewound, through the whole service."""

import random

import pytest

from tests.support.engines import trie_size
from tests.support.processes import COMPLETIONS, line, prefilled, serve
from tests.support.tiny_models import VOCABULARY


@pytest.mark.slow
def test_a_batch_that_spans_many_claims_behind_a_long_system_prompt_and_a_miss_that_says_why(model, kind, tmp_path):
    rng = random.Random(0)

    def text(length):
        return rng.choices(range(9, VOCABULARY), k=length)

    system = text(4200)
    documents = [system + text(300) for _ in range(4)]
    prompts = [document + text(6) for document in documents for _ in range(150)]
    rng.shuffle(prompts)
    with serve(model, tmp_path / "data") as server:
        lines = [line(str(at), prompt, max_tokens=1) for at, prompt in enumerate(prompts)]
        usage = server.finish(server.submit(lines, COMPLETIONS)).usage
        assert usage.input_tokens - usage.input_tokens_details.cached_tokens <= trie_size(prompts) + 2 * len(prompts)
        assert "computed tokens again" not in server.log.read_text()  # As it would, had a claim's edge lost a fork.

        before = server.counter("prefixq_recomputed_tokens_total")
        body = server.http.post(COMPLETIONS, json=line("", [*system[:1000], 5])["body"]).json()
        missed = 1000 - 512 if kind == "recurrent" else 0
        assert prefilled(body) == missed + 1
        assert server.counter("prefixq_recomputed_tokens_total") - before == missed
        if missed:
            assert body["usage"]["prompt_tokens_details"]["recomputed_tokens"] == {"no_snapshot": missed}
            assert f"computed tokens again: no_snapshot {missed}" in server.log.read_text()
