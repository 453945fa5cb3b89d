import openai
import pytest
from openai.types import Batch
from openai.types.chat import ChatCompletion

from benchmarks.workloads import batch as workload
from tests.support.processes import CHAT, COMPLETIONS, jsonl, line, prefilled, until

COUNTERS = [f"prefixq_{name}_tokens_total" for name in ("prefill", "cached", "generated")]


def slow_lines(count):
    """One that ends at once, and others that would take minutes."""
    return [line("quick", max_tokens=1), *(line(f"slow-{at}", f"{at}", max_tokens=30_000) for at in range(count))]


@pytest.mark.parametrize("name", ["classify", "docqa", "agent", "samples"])
def test_a_shuffled_workload_computes_each_prefix_once_and_the_books_agree(server, name):
    lines = workload(name)
    for each in lines:
        each["body"]["cache_salt"] = name
    before = [server.counter(counter) for counter in COUNTERS]
    batch = server.finish(server.submit(lines, metadata={"job": name}))
    Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.model, batch.metadata, batch.error_file_id) == (
        "completed",
        "default",
        {"job": name},
        None,
    )
    assert batch.request_counts.to_dict() == {"total": len(lines), "completed": len(lines), "failed": 0}

    outputs = server.lines(batch.output_file_id)
    assert [each["custom_id"] for each in outputs] == [each["custom_id"] for each in lines]
    bodies = [each["response"]["body"] for each in outputs]
    assert all(ChatCompletion.model_validate(body).choices[0].finish_reason == "length" for body in bodies)
    computed, cached = sum(map(prefilled, bodies)), batch.usage.input_tokens_details.cached_tokens
    assert batch.optimum_tokens <= computed <= 1.02 * batch.optimum_tokens
    assert computed + cached == batch.usage.input_tokens
    counted = [server.counter(counter) - start for counter, start in zip(COUNTERS, before, strict=True)]
    assert counted == [computed, cached, sum(each["body"]["max_tokens"] for each in lines)]


def test_a_batch_that_spans_many_claims_and_slices_computes_its_rubric_once(server):
    lines = [
        line(str(at), [9] * 400 + [10 + at % 40, 10 + at // 40], max_tokens=1, cache_salt="own") for at in range(1300)
    ]
    batch = server.finish(server.submit(lines, COMPLETIONS))
    assert batch.usage.input_tokens - batch.usage.input_tokens_details.cached_tokens == 400 + 40 + 1300
    assert batch.optimum_tokens == 400 + 40 + 1300


def test_a_bad_line_fails_alone_and_says_why(server):
    bad = {
        "context": line("context", "word " * 40_000),
        "surrogate": line("surrogate", "half \ud83e"),
        "temperature": line("temperature", temperature=9),
        "not served": line("not served", model="other"),
        "JSON object": line("JSON object") | {"body": "Hi"},
    }
    odd_id = "nul \x00 \u2028 \ud83e"
    batch = server.finish(server.submit([*bad.values(), line(odd_id, "nul \x00")]))
    assert (batch.status, batch.request_counts.completed, batch.request_counts.failed) == ("completed", 1, len(bad))
    assert [each["custom_id"] for each in server.lines(batch.output_file_id)] == [odd_id]
    for cause, failure in zip(bad, server.lines(batch.error_file_id), strict=True):
        assert cause in failure["error"]["message"] == failure["response"]["body"]["error"]["message"]
        assert failure["response"]["status_code"] in (400, 404)


def test_a_malformed_file_fails_validation_with_line_numbers(server):
    batch = server.finish(server.submit(jsonl([line("a"), line("a")]) + b"{oops\n"))
    assert batch.status == "failed"
    assert [(error.code, error.line) for error in batch.errors.data] == [
        ("duplicate_custom_id", 2),
        ("invalid_json_line", 3),
    ]


def test_a_batch_for_an_unknown_model_fails_with_the_known_names(server):
    (error,) = server.finish(server.submit([line("a", model="gpt-4o")])).errors.data
    assert error.code == "model_not_found"
    assert "'default'" in error.message


def test_results_can_be_read_in_mid_run_and_cancelling_keeps_them(server):
    batch = server.submit(slow_lines(3))
    url = f"/v1/batches/{batch.id}/results"
    until(lambda: server.http.get(url).json()["data"])
    first = server.http.get(url).json()
    assert ([each["custom_id"] for each in first["data"]], first["has_more"]) == (["quick"], False)
    assert server.http.get(url, params={"after": first["next"]}).json()["next"] == first["next"]

    discarded = server.counter("prefixq_discarded_tokens_total")
    assert server.openai.batches.cancel(batch.id).status == "cancelling"
    batch = server.finish(batch)
    assert (batch.status, len(server.lines(batch.output_file_id))) == ("cancelled", 1)
    assert [each["error"]["code"] for each in server.lines(batch.error_file_id)] == ["batch_cancelled"] * 3
    until(lambda: server.counter("prefixq_discarded_tokens_total") > discarded)

    second = server.http.get(url, params={"after": first["next"], "limit": 2}).json()
    third = server.http.get(url, params={"after": second["next"]}).json()
    assert (second["has_more"], third["has_more"]) == (True, False)
    assert sorted(each["custom_id"] for each in second["data"] + third["data"]) == ["slow-0", "slow-1", "slow-2"]


def test_a_batch_cancelled_at_once_accounts_for_every_line_that_it_counted(server):
    batch = server.submit(slow_lines(3000))
    server.openai.batches.cancel(batch.id)
    batch = server.finish(batch)
    assert batch.status == "cancelled"
    assert batch.request_counts.completed + batch.request_counts.failed == batch.request_counts.total


def test_a_batch_expires_at_its_completion_window(server):
    batch = server.finish(server.submit(slow_lines(1), completion_window="2s"))
    assert batch.status == "expired"
    assert server.lines(batch.error_file_id)[-1]["error"]["code"] == "batch_expired"
    with pytest.raises(openai.ConflictError):
        server.openai.batches.cancel(batch.id)


def test_a_repeated_idempotency_key_returns_the_first_batch(server):
    file = server.openai.files.create(file=("in.jsonl", jsonl([line("a")])), purpose="batch")

    def create(window):
        headers = {"Idempotency-Key": "nightly"}
        return server.openai.batches.create(
            input_file_id=file.id, endpoint=CHAT, completion_window=window, extra_headers=headers
        )

    assert create("24h").id == create("24h").id
    with pytest.raises(openai.ConflictError):
        create("48h")


def test_batches_are_listed_newest_first_across_pages(server):
    made = [server.submit([line("same id")]).id for _ in range(3)]
    assert [batch.id for batch in server.openai.batches.list(limit=2)][:3] == made[::-1]


def test_a_wrong_submission_is_refused(server):
    with pytest.raises(openai.NotFoundError):
        server.openai.batches.create(input_file_id="file-none", endpoint=CHAT, completion_window="24h")
    with pytest.raises(openai.BadRequestError, match="endpoint"):
        server.submit([line("a")], "/v1/moderations")
