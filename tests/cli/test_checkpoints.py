import json
import subprocess
import sys

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.support.commands import invoke
from tests.support.processes import COMPLETIONS, jsonl, line, parse_jsonl, prefilled, serve
from tests.support.stores import Site, text, with_endings

PREFIX = text(0, 1500)


def lines(*endings, **options):
    return [line(str(ending), [*PREFIX, ending, 9], **options) for ending in endings]


def computed(bodies):
    return sum(map(prefilled, bodies))


@pytest.fixture
def run(tmp_path):
    def run(model, batch, **env):
        (tmp_path / "in.jsonl").write_bytes(jsonl(batch))
        paths = (tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--data-dir", tmp_path / "data")
        result = invoke("run", *paths, "--model", model, env=env)
        assert result.exit_code == 0, result.stderr
        bodies = [each["response"]["body"] for each in parse_jsonl((tmp_path / "out.jsonl").read_text())]
        return bodies, result.stderr

    return run


@pytest.mark.slow
def test_tomorrows_run_and_a_server_start_from_todays_checkpoint(tiny, run, tmp_path):
    model, data = tiny("qwen3_5_text"), tmp_path / "data"
    assert computed(run(model, lines(1, 2))[0]) == 1504
    restored, summary = run(model, lines(3, 4))
    assert (computed(restored), "restored  1,500 tokens" in summary) == (4, True)
    afresh, _ = run(model, lines(3, 4), PREFIXQ_NO_CACHE="1")
    assert computed(afresh) == 2 * 1502
    assert [body["choices"] for body in afresh] == [body["choices"] for body in restored]
    with serve(model, data) as server:
        options = ({"cache_prompt": False}, {"cache_salt": "a"}, {})
        bodies = [server.http.post(COMPLETIONS, json=lines(5, **each)[0]["body"]).json() for each in options]
        assert list(map(prefilled, bodies)) == [1502, 1502, 2]
        assert server.counter("prefixq_cached_tokens_total", tier="checkpoint") == 1500
        assert server.counter("prefixq_checkpoint_reads_total", outcome="ok") == 1
        server.http.post(COMPLETIONS, json=lines(6, cache_salt="a")[0]["body"])

    def command(*arguments):
        return invoke("checkpoints", *arguments, "--data-dir", data)

    assert [each["tokens"] for each in json.loads(command("--json").stdout)["checkpoints"]] == [1500, 1500]
    assert command("verify").exit_code == 0
    next(data.rglob("*.safetensors")).write_bytes(b"x")
    verified = command("verify")
    assert (verified.exit_code, "12 parts read, 1 damaged" in verified.stdout) == (1, True)
    assert "1 checkpoints" in command("list").stdout
    assert command("clear").exit_code == 0
    assert not list(data.rglob("*.safetensors"))


@pytest.mark.slow
def test_checkpoints_and_files_on_s3_and_a_store_that_cannot_be_reached(llama, run, tmp_path, monkeypatch):
    s3 = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    s3.start()
    settings = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
    settings |= {"AWS_ENDPOINT_URL": "http://{}:{}".format(*s3.get_host_and_port()), "AWS_MAX_ATTEMPTS": "1"}
    for name, value in (settings | {"PREFIXQ_CHECKPOINT_URL": "s3://bucket/prefixes"}).items():
        monkeypatch.setenv(name, value)
    try:
        client = boto3.client("s3", "us-east-1")
        client.create_bucket(Bucket="bucket")
        assert computed(run(llama, lines(1, 2))[0]) == 1504
        assert client.list_objects_v2(Bucket="bucket", Prefix="prefixes/")["KeyCount"] == 6 + 1
        with serve(llama, tmp_path / "data", "--files-url", "s3://bucket/files") as server:
            # Long enough to be uploaded in parts.
            batch = server.finish(server.submit(b" " * (20 << 20) + jsonl(lines(3)), COMPLETIONS))
            assert [prefilled(each["response"]["body"]) for each in server.lines(batch.output_file_id)] == [2]
        assert client.list_objects_v2(Bucket="bucket", Prefix="files/")["KeyCount"] == 2
    finally:
        s3.stop()
    bodies, log = run(llama, lines(4))
    assert (computed(bodies), "a checkpoint was not read" in log) == (1502, True)


KILLED_IN_A_WRITE = """
import os, pathlib, sys
from prefixq.store.folder import LocalFolder
from tests.support.stores import Site, text, with_endings

def write(folder, name, parts, whole=LocalFolder.write, written=[]):
    def dying():
        yield parts[0]
        os.kill(os.getpid(), 9)
    written.append(name)
    return whole(folder, name, dying() if len(written) == 4 else parts)

LocalFolder.write = write
Site(*map(pathlib.Path, sys.argv[1:])).restart().run(with_endings(text(0, 1500), 0, 1))
"""


@pytest.mark.slow
def test_a_kill_during_a_write_leaves_no_checkpoint_and_the_next_write_makes_it(llama, tmp_path, pytestconfig):
    assert subprocess.call([sys.executable, "-c", KILLED_IN_A_WRITE, llama, tmp_path], cwd=pytestconfig.rootpath) == -9
    site = Site(llama, tmp_path)
    assert (len(site.files()), len(list(tmp_path.rglob("*.partial"))), site.lengths()) == (2, 1, [])
    assert site.restart().run(with_endings(PREFIX, 2, 3), check=True) == 1540
    assert site.restart().run(with_endings(PREFIX, 4), check=True) == 20
