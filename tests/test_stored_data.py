"""What a release has stored opens, whole, in every later one.

Each folder of fixtures/ has two small models with random weights, a data folder that served them in turn, and what it
answered then. `python -m tests.support.record_release` adds a folder for a release. Never edit one.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.commands import invoke
from tests.support.processes import COMPLETIONS, line, serve

RELEASES = sorted((Path(__file__).parent / "fixtures").iterdir())
SERVED = [
    *((release, "recurrent") for release in RELEASES),
    *(pytest.param(release, "window", marks=pytest.mark.slow) for release in RELEASES),
]
"""A server takes one model. Its second start on a folder differs only in the kind of checkpoint."""
FOR_EVER = ("--retention", "99999d", "--checkpoint-max-age", "99999d")
SERVER_OPTIONS = {
    "float32": (*FOR_EVER, "--dtype", "float32"),
    "auto": (*FOR_EVER, "--inexact-checkpoints"),
}
"""By the --dtype that wrote the checkpoints."""
LOGPROB_TOLERANCE = {"float32": 1e-3, "auto": 2e-3}
"""Another CPU may round a float16 key the other way. Not rounding any at all moves these logprobs by up to 5e-4."""


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def data(release, tmp_path):
    """A copy of the release's data folder, as if no time had passed."""
    copy = shutil.copytree(release / "data", tmp_path / "data")
    with closing(sqlite3.connect(copy / "prefixq.db")) as database, database:
        database.execute("UPDATE batches SET expires_at = 1e11 WHERE status = 'in_progress'")
    return copy


@pytest.fixture
def then(release):
    """What the release answered. The first folder is in float32, and none of its open batch had finished."""
    recorded = json.loads((release / "expected.json").read_text())
    recorded.setdefault("dtype", "float32")
    recorded.setdefault("finished_lines", [])
    recorded.setdefault("open_line_tokens", recorded["answers"]["recurrent"]["token_ids"])
    return recorded


def test_checkpoints_are_listed_and_verified(data, then):
    def checkpoints(action):
        result = invoke("checkpoints", action, "--json", "--data-dir", data)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert [each["tokens"] for each in checkpoints("list")["checkpoints"]] == [len(then["prefix"])] * 2
    assert checkpoints("verify") == {"parts": len(list(data.rglob("*.safetensors"))), "damaged": {}}


@pytest.mark.parametrize(("release", "state"), SERVED, ids=lambda value: getattr(value, "name", value))
def test_keys_results_queued_jobs_and_checkpoints_open(release, data, then, state):
    with serve(release / f"{state}.gguf", data, *SERVER_OPTIONS[then["dtype"]]) as server:
        assert server.http.get("/v1/batches").status_code == 401
        server.http.headers["authorization"] = f"Bearer {then['key']}"
        server.openai.api_key = then["key"]

        assert server.job(then["job"]["id"]).items() >= then["job"].items()
        assert server.lines(server.openai.batches.retrieve(then["batch"]).output_file_id) == then["output"]

        if state == "recurrent":  # The open batch is pinned to this model.
            resumed = server.finish(server.openai.batches.retrieve(then["open_batch"]))
            *finished, last = server.lines(resumed.output_file_id)
            assert finished == then["finished_lines"]
            assert last["response"]["body"]["choices"][0]["token_ids"] == then["open_line_tokens"]

        request = line("", [*then["prefix"], 5, 6], logprobs=0, return_token_ids=True)["body"]
        body = server.http.post(COMPLETIONS, json=request).json()
        assert body["numerics"].endswith("-inexact") == (then["dtype"] == "auto")
        (answer,) = body["choices"]
        released = then["answers"][state]
        assert answer["token_ids"] == released["token_ids"]
        assert answer["logprobs"]["token_logprobs"] == pytest.approx(
            released["logprobs"]["token_logprobs"], abs=LOGPROB_TOLERANCE[then["dtype"]]
        )
        assert server.counter("prefixq_cached_tokens_total", tier="checkpoint") == len(then["prefix"])

        assert server.http.get(f"/v1/batches/{then['batch']}").json()["reused_answers"] == 0
        for prompt, is_stored in (([5, 6], True), (request["prompt"], then["dtype"] != "auto")):
            twice = [server.http.post(COMPLETIONS, json=line("", prompt, reuse_answers=True)["body"]) for _ in range(2)]
            assert [each.json()["usage"].get("reused", False) for each in twice] == [False, is_stored]
