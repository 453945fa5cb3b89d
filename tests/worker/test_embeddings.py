"""From an embedding request's body to its response's."""

import pytest
from gguf import PoolingType

from prefixq.protocol.errors import RequestError
from tests.support.bodies import Answering
from tests.support.embeddings import hf_embedding, write_embedder
from tests.support.tiny_models import END_OF_TEXT, hf_model, hf_tokenizer

TEXT = "The parcel came late."
MODEL = hf_model("qwen3")


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return Answering(write_embedder(tmp_path_factory.mktemp("models") / "embedder.gguf", MODEL))


def close_to(tokens, pooling, dimensions=None):
    return pytest.approx(hf_embedding(MODEL, tokens, pooling, dimensions), abs=1e-4)


def test_a_text_gets_the_end_token_and_token_ids_are_used_as_given(embedder):
    tokens = hf_tokenizer().encode(TEXT).ids
    body = embedder.embed([TEXT, tokens], cache_salt="own")
    assert [entry["index"] for entry in body["data"]] == [0, 1]
    assert body["data"][0]["embedding"] == close_to([*tokens, END_OF_TEXT], "last")
    assert body["data"][1]["embedding"] == close_to(tokens, "last")
    total = 2 * len(tokens) + 1
    cached = total - embedder.engine.computed_tokens
    assert body["usage"] == {
        "prompt_tokens": total,
        "total_tokens": total,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
    assert cached > 0
    assert (embedder.result.cut_off_answers, embedder.result.empty_answers) == (0, 0)


def test_dimensions_are_cut_and_scaled_again_and_a_request_may_choose_the_pooling(embedder):
    [entry] = embedder.embed([9, 10, 11], dimensions=5, pooling="mean")["data"]
    assert entry["embedding"] == close_to([9, 10, 11], "mean", 5)


def test_a_model_that_names_no_pooling_is_not_guessed_at(tiny):
    answering = Answering(tiny("qwen3"))
    with pytest.raises(RequestError, match=r'names no pooling\. Give "pooling": "last" or "mean".*no end token'):
        answering.embed(TEXT)
    [entry] = answering.embed(TEXT, pooling="last")["data"]
    assert entry["embedding"] == close_to(hf_tokenizer().encode(TEXT).ids, "last")


def test_an_embedding_model_writes_text_only_with_an_output_layer_and_then_from_the_usual_tokens(embedder, tmp_path):
    with pytest.raises(RequestError, match=r"cannot answer /v1/chat/completions\. Use /v1/embeddings"):
        embedder.chat(TEXT)
    answering = Answering(write_embedder(tmp_path / "both.gguf", MODEL, PoolingType.MEAN, output_layer=True))
    tokens = hf_tokenizer().encode(TEXT).ids
    assert answering.complete(TEXT, max_tokens=1)["usage"]["prompt_tokens"] == len(tokens)
    assert answering.embed(TEXT)["data"][0]["embedding"] == close_to([*tokens, END_OF_TEXT], "mean")


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("", {}, "input 0 is empty"),
        ([], {}, "the list is empty"),
        (["a", []], {}, "input 1 is empty"),
        ([1.5], {}, "a string, a list of token ids"),
        (["a"] * 2049, {}, "at most 2,048"),
        ([512], {}, "token id outside"),
        ([9] * 4097, {}, "context holds 4,096"),
        ("a", {"dimensions": 0}, "dimensions"),
        ("a", {"encoding_format": "int8"}, "encoding_format"),
        ("a", {"pooling": "cls"}, "pooling"),
        ("a", {"max_tokens": 3}, "max_tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_with_its_cause(embedder, given, options, message):
    with pytest.raises(RequestError, match=message):
        embedder.embed(given, **options)


@pytest.mark.parametrize(
    ("bad", "code"),
    [("7" * 4096, "context_length_exceeded"), ([9] * 4097, "context_length_exceeded"), ([512], "invalid_prompt")],
    ids=["long text", "many ids", "unknown id"],
)
def test_a_refusal_names_the_one_of_several_inputs_that_caused_it(embedder, bad, code):
    with pytest.raises(RequestError, match=r"^Invalid 'input\[2\]'\. ") as refusal:
        embedder.embed(["a", "b", bad, "c"])
    assert (refusal.value.param, refusal.value.code) == ("input[2]", code)
