"""Writes a new folder of tests/fixtures with the installed version: `python -m tests.support.record_release FOLDER`.

The folder gets the version's interface, a data folder that served two small models in turn, and what it answered.
"""

import json
import random
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil

from tests.support import interface
from tests.support.processes import COMPLETIONS, line, prefixq, serve, until

MODELS = Path(__file__).parents[1] / "fixtures" / "0.1"
PREFIX = random.Random(1).choices(range(9, 512), k=530)
FORCED_TOKEN = 77
LONG_ANSWER = 200


def record_interface(model, scratch):
    parts = {part.__name__: part() for part in interface.PARTS_OF_THE_SOURCE}
    with serve(model, scratch / "interface") as server:
        return parts | {part.__name__: part(server) for part in interface.PARTS_OF_A_SERVER}


def record_data(folder, data):
    """Leaves a key, a finished batch and job, a checkpoint for each model, and a batch whose server was killed."""
    key = prefixq("keys", "create", "--data-dir", data, check=True).stdout.strip()
    expected = {"key": key, "prefix": PREFIX, "dtype": "auto", "answers": {}}
    for state in ("window", "recurrent"):
        with serve(folder / f"{state}.gguf", data) as server:
            _authorise(server, key)
            lines = [line("a", [*PREFIX, 1, 2]), line("b", [*PREFIX, 3, 4])]
            batch = server.finish(server.submit(lines, COMPLETIONS))
            job = server.post_job(line("c", [*PREFIX, 5, 6], logprobs=0, return_token_ids=True)).json()
            expected["batch"] = batch.id
            expected["output"] = server.lines(batch.output_file_id)
            expected["job"] = server.job(job["id"])
            expected["answers"][state] = expected["job"]["response"]["body"]["choices"][0]
    with serve(folder / "recurrent.gguf", data) as server:
        _authorise(server, key)
        return expected | _interrupt_a_batch(server)


def _interrupt_a_batch(server):
    """The open line's options force its answer, so that only a version that reads them gives the same."""
    forced = {"max_tokens": LONG_ANSWER, "logit_bias": {str(FORCED_TOKEN): 100}, "return_token_ids": True}
    lines = [line("finished", [5, 6], max_tokens=1, return_token_ids=True), line("open", [5, 7], **forced)]
    worker = server.worker()
    batch = server.submit(lines, COMPLETIONS)
    until(lambda: server.batch(batch).request_counts.completed)
    worker.suspend()
    (finished,) = server.http.get(f"/v1/batches/{batch.id}/results").json()["data"]
    server.process.kill()
    worker.kill()
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    return {"open_batch": batch.id, "finished_lines": [finished], "open_line_tokens": [FORCED_TOKEN] * LONG_ANSWER}


def _authorise(server, key):
    server.http.headers["authorization"] = f"Bearer {key}"
    server.openai.api_key = key


def _compact(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 1024; VACUUM")


def main(folder):
    folder.mkdir()
    for model in MODELS.glob("*.gguf"):
        shutil.copy(model, folder)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        parts = record_interface(folder / "window.gguf", scratch)
        (folder / "interface.json").write_text(json.dumps(parts, indent=1, sort_keys=True) + "\n")
        expected = record_data(folder, scratch / "data")
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
        _compact(scratch / "data" / "prefixq.db")
        shutil.copytree(scratch / "data", folder / "data", ignore=shutil.ignore_patterns("*.lock"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
