"""/v1/embeddings on a real server, with the official client and with the commands."""

import json

import openai
import pytest
from openai.types import CreateEmbeddingResponse

from tests.support.commands import invoke
from tests.support.embeddings import hf_embedding, write_embedder
from tests.support.engines import SIXTEEN_BITS
from tests.support.processes import jsonl, parse_jsonl
from tests.support.tiny_models import END_OF_TEXT, hf_model, hf_tokenizer

EMBEDDINGS = "/v1/embeddings"
INSTRUCTION = "Find the tickets that ask for the same thing. " * 4
TEXTS = [f"{INSTRUCTION}The parcel is late.", f"{INSTRUCTION}Where is my order?"]


def embedding_line(custom_id, given, **options):
    body = {"model": "default", "input": given} | options
    return {"custom_id": custom_id, "method": "POST", "url": EMBEDDINGS, "body": body}


def vectors(body):
    return [entry.embedding for entry in CreateEmbeddingResponse.model_validate(body, strict=True).data]


def test_the_client_a_job_and_a_batch_get_the_same_embeddings_as_transformers(server):
    created = server.openai.embeddings.create(model="default", input=TEXTS, user="u", extra_body={"pooling": "last"})
    for entry, text in zip(created.data, TEXTS, strict=True):
        expected = hf_embedding(hf_model("llama"), hf_tokenizer().encode(text).ids, "last")
        assert entry.embedding == pytest.approx(expected, abs=SIXTEEN_BITS)
    assert created.usage.prompt_tokens_details["cached_tokens"] >= len(hf_tokenizer().encode(INSTRUCTION).ids) - 1
    assert created.numerics.startswith("v3-float16")

    request = embedding_line("a", TEXTS, pooling="last")
    batch = server.finish(server.submit([request], EMBEDDINGS))
    assert (batch.usage.input_tokens, batch.usage.output_tokens) == (created.usage.prompt_tokens, 0)
    for body in (
        server.http.post(EMBEDDINGS, json=request["body"]).json(),
        server.job(server.post_job(request).json()["id"])["response"]["body"],
        server.lines(batch.output_file_id)[0]["response"]["body"],
    ):
        assert vectors(body) == [entry.embedding for entry in created.data]


def test_a_stored_embedding_serves_only_the_same_pooling_dimensions_and_format(server):
    def embed(**options):
        body = {"input": "Stored.", "pooling": "mean", "reuse_answers": True} | options
        return server.http.post(EMBEDDINGS, json=body).json()

    first, again = embed(), embed()
    tokens = first["usage"]["prompt_tokens"]
    details = {"cached_tokens": tokens}
    assert again == first | {"usage": first["usage"] | {"prompt_tokens_details": details, "reused": True}}
    for other in ({"pooling": "last"}, {"dimensions": 8}, {"encoding_format": "base64"}):
        assert "reused" not in embed(**other)["usage"]


def test_more_dimensions_than_the_model_has_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="Give 1 to 64"):
        server.openai.embeddings.create(model="default", input="a", dimensions=65, extra_body={"pooling": "mean"})


@pytest.mark.slow
def test_the_commands_plan_run_and_verify_a_file_for_an_embedding_model(tmp_path):
    model = hf_model("qwen3")
    path, source = write_embedder(tmp_path / "embedder.gguf", model), tmp_path / "in.jsonl"
    source.write_bytes(jsonl([embedding_line("a", TEXTS), embedding_line("b", TEXTS, pooling="mean")]))
    tokens = [[*hf_tokenizer().encode(text).ids, END_OF_TEXT] for text in TEXTS]

    plan = json.loads(invoke("plan", source, "--model", path, "--tokens").stdout)
    assert (plan["tokens"]["a"], plan["unshared_requests"]) == (tokens, 2)

    result = invoke(
        "run", source, "--model", path, "-o", tmp_path / "out.jsonl", "--no-thinking", "--body", '{"max_tokens": 8}'
    )
    assert result.exit_code == 0, result.stderr
    for output, pooling in zip(parse_jsonl((tmp_path / "out.jsonl").read_text()), ["last", "mean"], strict=True):
        for vector, each in zip(vectors(output["response"]["body"]), tokens, strict=True):
            assert vector == pytest.approx(hf_embedding(model, each, pooling), abs=SIXTEEN_BITS)

    verified = invoke("bench", "--verify", "--model", path, "--input", source, "--json")
    assert verified.exit_code == 0, verified.stderr
    assert json.loads(verified.stdout)["identical"] == 4
