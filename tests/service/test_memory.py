"""No input takes a process beyond 400 MiB. The figures are the peak resident memory of the real commands."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from prefixq.client import Client
from prefixq.protocol.json_text import MAX_OBJECTS
from prefixq.store.paging import PAGE_BYTES
from tests.support.cluster import Cluster
from tests.support.commands import invoke
from tests.support.processes import CHAT, COMPLETIONS, Server, jsonl, line, parse_jsonl, serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")

BOUND_MIB = 400
on_postgres = pytest.mark.parametrize("deployment", ["postgres"], indirect=True)
"""For what takes the same path on SQLite."""
HELLO = '"messages":[{"role":"user","content":"Hi"}],"max_tokens":1'
PLACES = {
    "messages": (CHAT, '{"messages":[%s]}'),
    "parts": (CHAT, '{"messages":[{"role":"user","content":[%s]}]}'),
    "calls": (CHAT, '{"messages":[{"role":"assistant","tool_calls":[%s]}]}'),
    "tools": (CHAT, "{" + HELLO + ',"tools":[%s]}'),
    "stop": (CHAT, "{" + HELLO + ',"stop":[%s]}'),
    "ignored": (CHAT, "{" + HELLO + ',"metadata":[%s]}'),
    "choice": (CHAT, "{" + HELLO + ',"structured_outputs":{"choice":[%s]}}'),
    "enum": (CHAT, "{" + HELLO + ',"structured_outputs":{"json":{"enum":[%s]}}}'),
    "prompt": (COMPLETIONS, '{"prompt":[%s]}'),
}
PLACES_IN_STRINGS = {
    "quoted schema": (CHAT, "{" + HELLO + ',"structured_outputs":{"json":"{\\"enum\\":[%s]}"}}'),
    "arguments": (CHAT, '{"messages":[{"role":"assistant","tool_calls":[{"function":{"arguments":"[%s]"}}]}]}'),
}
ITEMS = ["{}", "[]", '""', '"ab"', "300", "-7", "1.5", "null", '{"a":[]}', '{"role":"assistant"}', '{"function":{}}']


def many(place, item, count):
    """Returns a url and a body with so many items in one place, or as many as a request has bytes for."""
    url, template = (PLACES | PLACES_IN_STRINGS)[place]
    if place in PLACES_IN_STRINGS:
        item = json.dumps(item)[1:-1]
    count = min(count, (31 << 20) // (len(item) + 1))
    return url, template % (f"{item}," * (count - 1) + item)


def batch_file(url, body):
    """Returns a file with this body, and then a good line."""
    good = line("good", "Hi" if url == CHAT else [5])
    return f'{{"body":{body},"url":"{url}","custom_id":"large"}}\n'.encode() + jsonl([good])


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


@dataclass
class Deployment:
    server: Server
    pids: dict[str, int]
    """Of the processes that must stay under the bound."""
    worker_pid: int

    def check_memory(self):
        peaks = {name: peak_mib(pid) for name, pid in self.pids.items()}
        assert max(peaks.values()) < BOUND_MIB, peaks

    def post_all(self, url, bodies):
        """Posts the bodies at once, and asks /healthz until all are answered."""
        with ThreadPoolExecutor(len(bodies)) as pool:
            posts = [pool.submit(self.server.http.post, url, content=body) for body in bodies]
            while wait(posts, timeout=0.1).not_done:
                assert self.server.http.get("/healthz").status_code == 200
        return [post.result() for post in posts]

    def run_both_ways(self, url, body):
        """Returns the blocking route's response, which the same body must also get as a batch's line."""
        (response,) = self.post_all(url, [body])
        batch = self.server.finish(self.server.submit(batch_file(url, body), url))
        large, good = self.server.http.get(f"/v1/batches/{batch.id}/results?order=input").json()["data"]
        assert (large["custom_id"], large["response"]["status_code"]) == ("large", response.status_code)
        assert good["response"]["status_code"] == 200
        assert response.status_code in (200, 400)
        self.check_memory()
        return response


@pytest.fixture(scope="module", params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def deployment(request, llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("memory")
    if request.param == "sqlite":
        with serve(llama, folder / "data") as server:
            yield Deployment(server, {"api and dispatcher": server.process.pid}, server.worker().pid)
        return
    with Cluster(folder, request.getfixturevalue("postgres"), request.getfixturevalue("redis"), 60) as cluster:
        worker = cluster.add_worker(llama)
        cluster.ready()
        pids = {"api": cluster.api.popen.pid, "dispatcher": cluster.dispatcher.popen.pid}
        yield Deployment(cluster.client(), pids, worker.popen.pid)


@pytest.mark.parametrize(
    ("place", "item", "count"),
    [
        ("messages", "{}", 1_000_000),
        ("quoted schema", "{}", 1_000_000),
        ("arguments", "{}", 1_000_000),
        pytest.param("prompt", '""', 10_000_000, marks=pytest.mark.slow),
        pytest.param("ignored", "1e15", 6_000_000, marks=pytest.mark.slow),
    ],
)
def test_millions_of_small_values_are_refused_and_fail_only_their_line(deployment, place, item, count):
    response = deployment.run_both_ways(*many(place, item, count))
    assert "more than 500,000" in response.json()["error"]["message"]


def test_any_body_of_many_small_values_stays_under_the_bound(deployment):
    @settings(max_examples=6, phases=[Phase.generate])
    @given(
        st.sampled_from(sorted(PLACES | PLACES_IN_STRINGS)),
        st.sampled_from(ITEMS),
        st.sampled_from([MAX_OBJECTS // share - 20 for share in (1, 3, 25)] + [MAX_OBJECTS * 2]),
    )
    def check(place, item, count):
        deployment.run_both_ways(*many(place, item, count))

    check()


@pytest.mark.slow
@on_postgres
@pytest.mark.parametrize(
    ("place", "item", "count", "message"),
    [
        ("prompt", "300", 1_000_000, "1,000,000 in the prompt"),
        ("messages", '{"role":"assistant"}', 50_000, "context holds"),
        ("enum", '"ab"', MAX_OBJECTS - 20, "100,000 JSON values"),
        ("prompt", json.dumps('{"a": [1, {}]},' * 1_800_000), 1, "context holds"),
    ],
    ids=["many ids", "most messages", "most strings", "text full of braces"],
)
def test_what_is_just_under_the_limits_is_read_under_the_bound(deployment, place, item, count, message):
    url, body = many(place, item, count)
    assert message in deployment.run_both_ways(url, body).json()["error"]["message"]


@pytest.mark.slow
def test_the_most_prompts_with_thousands_of_ids_each_are_answered_under_the_bound(deployment):
    body = json.dumps({"prompt": [[300] * 3000] * 2048, "max_tokens": 1}, separators=(",", ":"))
    (response,) = deployment.post_all(COMPLETIONS, [body])
    assert len(response.json()["choices"]) == 2048
    deployment.check_memory()


@pytest.mark.slow
@on_postgres
def test_many_large_bodies_at_once_stay_under_the_bound(deployment):
    url, body = many("stop", '"' + "x" * 60 + '"', MAX_OBJECTS - 20)
    assert {response.status_code for response in deployment.post_all(url, [body.encode()] * 8)} == {400}
    deployment.check_memory()


@pytest.mark.slow
@on_postgres
def test_lines_with_their_own_large_grammars_do_not_pile_up(deployment):
    before = peak_mib(deployment.worker_pid)
    choices = [[f"label {own} number {number}" for number in range(10_000)] for own in range(30)]
    lines = [line(str(own), max_tokens=40, structured_outputs={"choice": each}) for own, each in enumerate(choices)]
    batch = deployment.server.finish(deployment.server.submit(lines))
    for result in deployment.server.lines(batch.output_file_id):
        assert result["response"]["body"]["choices"][0]["message"]["content"] in choices[int(result["custom_id"])]
    assert batch.request_counts.completed == 30
    assert peak_mib(deployment.worker_pid) - before < BOUND_MIB
    deployment.check_memory()


@pytest.mark.slow
@on_postgres
def test_a_page_of_large_results_is_short_and_the_client_follows_it(deployment):
    server = deployment.server
    lines = [line(str(number), [5] * 300, echo=True, logprobs=20, max_tokens=0) for number in range(60)]
    batch = server.finish(server.submit(lines, COMPLETIONS))
    page = server.http.get(f"/v1/batches/{batch.id}/results")
    assert page.json()["has_more"]
    assert len(page.content) < PAGE_BYTES + 100_000
    results = Client(str(server.http.base_url), None).results(batch.id)
    assert [result["custom_id"] for result in results] == [each["custom_id"] for each in lines]
    deployment.check_memory()


def test_the_commands_fail_only_the_line_that_is_too_large(deployment, llama, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_bytes(batch_file(*many("messages", "{}", 600_000)))
    target = ("--url", deployment.server.http.base_url, "--data-dir", tmp_path)
    invoke("submit", path, *target, "--body", '{"max_tokens": 2}', "--wait", "-o", tmp_path / "out.jsonl")
    large, good = parse_jsonl((tmp_path / "out.jsonl").read_text())
    assert (large["custom_id"], large["error"]["code"], good["error"]) == ("large", "too_many_values", None)
    plan = invoke("plan", path, "--model", llama)
    assert "more than 500,000 objects" in plan.output


def test_an_idempotency_key_has_a_limit(deployment):
    longest, too_long = (
        deployment.server.post_job(line("a"), headers={"idempotency-key": "k" * length}) for length in (512, 513)
    )
    assert (longest.status_code, too_long.status_code) == (202, 400)
    assert "512 characters" in too_long.json()["error"]["message"]
