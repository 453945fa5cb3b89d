"""/v1/decisions on a real server, with the official client and with the commands."""

from openai.types import Decision

from tests.support.commands import invoke
from tests.support.processes import jsonl, parse_jsonl

DECISIONS = "/v1/decisions"
QUESTIONS = [
    {"type": "predicate", "name": "late", "instructions": "Is it late?"},
    {
        "type": "choice",
        "instructions": "What?",
        "choices": [{"value": "the pump"}, {"value": "the order"}, {"value": True}],
    },
    {
        "type": "score",
        "name": "urgency",
        "instructions": "How urgent?",
        "levels": [{"label": "low"}, {"label": "high"}],
    },
]
BODY = {"model": "default", "input": "In Oslo the clerk delayed the order. " * 10, "questions": QUESTIONS}
LINE = {"custom_id": "a", "method": "POST", "url": DECISIONS, "body": BODY}


def test_the_route_a_job_and_a_batch_give_the_same_probabilities(server):
    before = {name: server.counter(f"prefixq_{name}_tokens_total") for name in ("prefill", "generated")}
    first = server.openai.decisions.create(**BODY, safety_identifier="someone", prompt_cache_key="tickets")
    assert [(each.type, each.name) for each in first.answers] == [
        ("predicate", "late"),
        ("choice", None),
        ("score", "urgency"),
    ]
    computed = first.usage.input_tokens - first.usage.input_tokens_details.cached_tokens
    assert {name: server.counter(f"prefixq_{name}_tokens_total") - count for name, count in before.items()} == {
        "prefill": computed,
        "generated": 0,
    }

    batch = server.finish(server.submit([LINE], DECISIONS))
    for body in (
        server.job(server.post_job(LINE).json()["id"])["response"]["body"],
        server.lines(batch.output_file_id)[0]["response"]["body"],
    ):
        again = Decision.model_validate(body, strict=True)
        assert [each.model_dump() for each in again.answers] == [each.model_dump() for each in first.answers]
        assert again.usage.input_tokens == first.usage.input_tokens
    assert (batch.usage.input_tokens, batch.answer_counts) == (first.usage.input_tokens, {"cut_off": 0, "empty": 0})


def test_a_decision_can_be_reused(server):
    first, second = (server.http.post(DECISIONS, json=BODY | {"reuse_answers": True}).json() for _ in range(2))
    assert (second["answers"], second["usage"]["reused"]) == (first["answers"], True)
    assert second["usage"]["input_tokens_details"]["cached_tokens"] == first["usage"]["input_tokens"]


def test_the_commands_take_a_file_of_decisions(server, llama, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(jsonl([LINE]))
    url = str(server.http.base_url)
    assert invoke("submit", source, "--url", url, "-o", output, "--no-thinking").exit_code == 0
    assert len(parse_jsonl(output.read_text())[0]["response"]["body"]["answers"]) == 3
    assert invoke("plan", source, "--model", llama).exit_code == 0
