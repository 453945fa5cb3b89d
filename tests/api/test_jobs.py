import httpx
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from benchmarks.workloads import batch as workload
from tests.support.processes import line, prefilled, until

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_chat_completion_has_openais_shape(server):
    (model,) = server.openai.models.list()
    assert server.openai.models.retrieve("default") == model
    chat = server.openai.chat.completions.create(
        model="default", messages=HELLO, max_completion_tokens=5, temperature=0, logprobs=True, top_logprobs=3
    )
    ChatCompletion.model_validate(chat.to_dict())
    assert (chat.model, chat.system_fingerprint, chat.usage.completion_tokens) == ("default", model.fingerprint, 5)
    entries = chat.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == chat.choices[0].message.content
    assert all(len(entry.top_logprobs) == 3 and entry.logprob == entry.top_logprobs[0].logprob for entry in entries)


def test_logprobs_come_from_the_unmodified_distribution(server):
    def first(**options):
        options |= {"extra_body": {"return_token_ids": True, "top_k": 1}}
        answer = server.openai.completions.create(model="default", prompt=[9, 8], max_tokens=1, logprobs=1, **options)
        Completion.model_validate(answer.to_dict())
        assert answer.usage.prompt_tokens == 2
        return answer.choices[0].token_ids[0], answer.choices[0].logprobs.token_logprobs[0]

    assert first(temperature=1.7) == pytest.approx(first(temperature=0), abs=1e-4)
    assert first(temperature=0)[1] < -0.1


def test_defaults_for_max_tokens(server):
    options = {"model": "default", "extra_body": {"ignore_eos": True}}
    assert server.openai.completions.create(prompt="Hi", **options).usage.completion_tokens == 16
    assert server.openai.chat.completions.create(messages=HELLO, **options).usage.completion_tokens == 24


def test_seeds_and_stop_strings_reach_the_engine(server):
    def text(**options):
        options |= {"max_tokens": 40, "extra_body": {"ignore_eos": True}}
        return server.openai.completions.create(model="default", prompt="Hi", **options).choices[0].text

    whole = text(seed=1)
    assert whole == text(seed=1) != text(seed=2)
    stop = next(whole[at : at + 3] for at in range(10, len(whole)) if whole[at : at + 3].isascii())
    assert text(seed=1, stop=stop) == whole[: whole.index(stop)]


def test_cache_prompt_and_cache_salt_control_reuse(server):
    def computed(**options):
        job = server.post_job(line("a", [33] * 50, **options)).json()
        return prefilled(server.job(job["id"])["response"]["body"])

    assert [computed(), computed(), computed(cache_prompt=False), computed(cache_salt="other")] == [50, 1, 50, 50]


def test_jobs_sent_one_by_one_are_grouped_like_batch_lines(server):
    lines = workload("docqa", seed=1, scale=0.5)
    salted = [[each | {"body": each["body"] | {"cache_salt": salt}} for each in lines] for salt in ("alone", "batch")]
    accepted = [server.post_job(each) for each in salted[0]]
    assert {(response.status_code, response.json()["status"]) for response in accepted} == {(202, "queued")}
    alone = [server.job(response.json()["id"])["response"]["body"] for response in accepted]
    batch = server.finish(server.submit(salted[1]))
    together = [each["response"]["body"] for each in server.lines(batch.output_file_id)]
    assert sum(map(prefilled, alone)) == sum(map(prefilled, together)) <= 1.02 * batch.optimum_tokens
    assert [body["choices"] for body in alone] == [body["choices"] for body in together]


def test_a_job_can_be_listed_awaited_and_cancelled(server):
    job = server.post_job(line(7, max_tokens=30_000) | {"priority": 3}).json()
    until(lambda: server.job(job["id"], wait=0.1)["status"] == "running")
    listed = server.http.get("/v1/jobs", params={"limit": 1}).json()["data"][0]
    assert (listed["id"], listed["custom_id"], listed["priority"], listed["response"]) == (job["id"], "7", 3, None)
    for _ in range(2):
        assert server.http.post(f"/v1/jobs/{job['id']}/cancel").json()["status"] == "cancelled"


def test_a_blocking_request_overtakes_a_queue_and_is_cancelled_if_its_client_leaves(server):
    batch = server.submit([line(str(at), f"{at}", max_tokens=40) for at in range(3000)])
    until(lambda: server.batch(batch).request_counts.completed)
    server.openai.chat.completions.create(model="default", messages=HELLO, max_tokens=1)
    assert server.batch(batch).request_counts.completed < 1000
    server.finish(server.openai.batches.cancel(batch.id))

    with pytest.raises(httpx.TimeoutException):
        server.http.post("/v1/chat/completions", json=line("a", max_tokens=30_000)["body"], timeout=0.5)
    until(lambda: server.http.get("/v1/jobs").json()["data"][0]["status"] == "cancelled")


def test_a_repeated_idempotency_key_returns_the_first_job(server):
    first, again, other = (
        server.post_job(line("a", text), headers={"Idempotency-Key": "once"}) for text in ("x", "x", "y")
    )
    assert (again.json()["id"], other.status_code) == (first.json()["id"], 409)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stream": True}, openai.BadRequestError, "stream"),
        ({"model": "gpt-4o"}, openai.NotFoundError, "Known models.*default"),
        ({"max_tokens": 40_000}, openai.BadRequestError, "context holds 32,768"),
        ({"prompt": [512]}, openai.BadRequestError, "token id"),
        ({"prompt": ""}, openai.BadRequestError, "empty"),
    ],
)
def test_a_wrong_request_gets_openais_error(server, options, error, message):
    with pytest.raises(error, match=message):
        server.openai.completions.create(**{"model": "default", "prompt": "Hi"} | options)


@pytest.mark.parametrize(
    ("method", "path", "content", "status"),
    [
        ("POST", "/v1/jobs", b"{oops", 400),
        ("POST", "/v1/jobs", b"\xff", 400),
        ("POST", "/v1/jobs", b"[]", 400),
        ("POST", "/v1/completions", b"[" * 100_000, 400),
        ("POST", "/v1/completions", b'{"prompt": "x", "\\ud83e": 1}', 400),
        ("GET", "/v1/jobs/%00", None, 404),
        ("GET", "/v1/jobs/x?wait=-1", None, 400),
        ("GET", "/v1/jobs?after=nothing", None, 400),
        ("GET", "/v1/moderations", None, 404),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_malformed_calls_get_an_error_body(server, method, path, content, status):
    response = server.http.request(method, path, content=content)
    assert (response.status_code, set(response.json()["error"])) == (status, {"message", "type", "param", "code"})


def test_status_routes_answer(server):
    assert [server.http.get(path).status_code for path in ("/healthz", "/readyz", "/docs", "/openapi.json")] == [
        200
    ] * 4
