"""What a release has stored opens, whole, in every later one. Add a folder to fixtures/ for a release; change none.

Each has two small models with random weights, a data folder that served them in turn, and what it answered then.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.processes import COMPLETIONS, line, serve

RELEASES = sorted((Path(__file__).parent / "fixtures").iterdir())
FOR_EVER = ("--retention", "99999d", "--checkpoint-max-age", "99999d", "--dtype", "float32")


@pytest.mark.parametrize("state", ["window", "recurrent"])
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_keys_results_queued_jobs_and_checkpoints_open(release, state, tmp_path):
    then = json.loads((release / "expected.json").read_text())
    data, answer = shutil.copytree(release / "data", tmp_path / "data"), then["answers"][state]
    with closing(sqlite3.connect(data / "prefixq.db")) as database, database:  # As if no time had passed.
        database.execute("UPDATE batches SET expires_at = 1e11 WHERE status = 'in_progress'")
    with serve(release / f"{state}.gguf", data, *FOR_EVER) as server:
        server.http.headers["authorization"], server.openai.api_key = f"Bearer {then['key']}", then["key"]
        assert server.job(then["job"]["id"]).items() >= then["job"].items()
        assert server.lines(server.openai.batches.retrieve(then["batch"]).output_file_id) == then["output"]
        if state == "recurrent":
            (queued,) = server.lines(server.finish(server.openai.batches.retrieve(then["open_batch"])).output_file_id)
            assert queued["response"]["body"]["choices"][0]["token_ids"] == answer["token_ids"]

        request = line("", [*then["prefix"], 5, 6], logprobs=0)["body"]
        logprobs = server.http.post(COMPLETIONS, json=request).json()["choices"][0]["logprobs"]["token_logprobs"]
        assert logprobs == pytest.approx(answer["logprobs"]["token_logprobs"], abs=1e-3)
        assert server.counter("prefixq_cached_tokens_total", tier="checkpoint") == len(then["prefix"])
