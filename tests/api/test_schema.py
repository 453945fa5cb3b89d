"""Seeded requests drawn from the OpenAPI page, valid and not: none gets a 500, and all answers fit the page."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from prefixq.protocol import schemas
from tests.support.processes import COMPLETIONS, jsonl, line, prefilled, serve

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


@pytest.mark.slow
def test_generated_requests_find_no_failure_and_no_hang(llama, tmp_path):
    # A short context bounds the work that a generated request can ask for.
    with serve(llama, tmp_path / "data", "--context-length", "48") as server:
        batch = server.finish(server.submit([line("a", logprobs=True), line("b", temperature=9)]))
        job = server.job(server.post_job(line("c")).json()["id"])
        known = {"batch_id": batch.id, "file_id": batch.output_file_id, "job_id": job["id"]}
        config = "".join(f'"path.{name}" = {json.dumps(value)}\n' for name, value in known.items())
        (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{config}")
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.http.base_url}/openapi.json"]
        command += ["--checks", CHECKS, "--seed", "0", "--max-examples", "15", "--phases", "examples,fuzzing"]
        command += ["--request-timeout", "60", "--generation-database", "none", "--suppress-health-check", "all"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stdout + result.stderr
        assert "Traceback" not in server.log.read_text()


def test_the_page_names_every_field_of_a_response(server):
    batch = server.finish(server.submit(gzip.compress(jsonl([line("a", logprobs=True, top_logprobs=1)]))))
    job = server.post_job(line("b", [5, 6], echo=True, logprobs=1, return_token_ids=True)).json()
    for path, schema in {
        f"/v1/batches/{batch.id}": schemas.Batch,
        f"/v1/batches/{batch.id}/results": schemas.Results,
        f"/v1/jobs/{job['id']}?wait=60": schemas.Job,
        "/v1/files": schemas.Page[schemas.File],
        "/v1/models": schemas.Models,
    }.items():
        body = server.http.get(path).json()
        assert schema.model_validate(body).model_dump(exclude_unset=True) == body


def test_several_prompts_and_answers_are_one_job_whose_usage_is_what_was_computed(server):
    before = server.counter("prefixq_prefill_tokens_total")
    prompts = [[301] * 40 + [7], [301] * 40 + [8, 9]]
    body = server.http.post(COMPLETIONS, json=line("", [], prompt=prompts, n=3, return_token_ids=True)["body"]).json()
    alone = [server.http.post(COMPLETIONS, json=line("", p, return_token_ids=True)["body"]).json() for p in prompts]
    assert [c["token_ids"] for c in body["choices"]] == [a["choices"][0]["token_ids"] for a in alone for _ in range(3)]
    assert (body["usage"]["prompt_tokens"], prefilled(body), body["usage"]["completion_tokens"]) == (83, 43, 24)
    assert server.counter("prefixq_prefill_tokens_total") - before == 43 + 2
