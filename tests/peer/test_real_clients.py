"""The examples of docs/clients.md, run as they stand. Each runs only where its variable is set:

INSPECT_PYTHON, a Python with inspect_ai and openai, and CURATOR_PYTHON, one with bespokelabs-curator.
"""

import ast
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.processes import serve

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/clients.md"


def needs(variable):
    return pytest.mark.skipif(variable not in os.environ, reason=f"{variable} names no Python with this client")


@pytest.fixture(scope="module")
def trained_server(tmp_path_factory):
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("server") / "data") as running:
        yield running


@pytest.fixture
def run(trained_server, tmp_path):
    """Runs a command with the programs of a client's Python, in a home of its own, and returns what it prints."""

    def run_command(variable, command):
        environment = {
            "PATH": f"{Path(os.environ[variable]).parent}{os.pathsep}{os.defpath}",
            "HOME": str(tmp_path),
            "OPENAI_BASE_URL": str(trained_server.openai.base_url),
            "OPENAI_API_KEY": "any",
            "HF_HUB_OFFLINE": "1",
        }
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "timeout": 600}
        result = subprocess.run(["env", *shlex.split(command)], **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run_command


def saved_example(heading, folder):
    """Saves the section's program under the name that the page gives it, and returns its command."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2]
    name, program, command = re.search(r"as `(.+?)`:\s+```python\n(.+?)```\s+```sh\n(.+?)```", section, re.S).groups()
    (folder / name).write_text(program)
    return command


def last_batch(server):
    batch = server.openai.batches.list(limit=1).data[0]
    return batch.endpoint, batch.request_counts.completed


@needs("INSPECT_PYTHON")
def test_inspect_finishes_an_evaluation_in_batch_mode(trained_server, run, tmp_path):
    run("INSPECT_PYTHON", saved_example("Inspect", tmp_path))
    [path] = (tmp_path / "logs").glob("*.eval")
    log = json.loads(run("INSPECT_PYTHON", f"inspect log dump {path}"))
    assert (log["status"], log["results"]["completed_samples"]) == ("success", 3)
    assert all(sample["output"]["completion"] for sample in log["samples"])
    assert last_batch(trained_server) == ("/v1/responses", 3)


@needs("CURATOR_PYTHON")
def test_curator_fills_a_plain_pydantic_model_in_batch_mode(trained_server, run, tmp_path):
    printed = run("CURATOR_PYTHON", saved_example("Bespoke Curator", tmp_path))
    rows = ast.literal_eval(printed.splitlines()[-1])
    assert [list(row) for row in rows] == [["sentiment", "product"]] * 3
    assert last_batch(trained_server) == ("/v1/chat/completions", 3)
