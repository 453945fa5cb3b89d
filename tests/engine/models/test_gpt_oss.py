"""What gpt-oss's files have beyond its arithmetic: experts in MXFP4, and parts that must not be missing."""

import pytest
from gguf import GGMLQuantizationType as Type
from gguf import quants

from prefixq_engine.errors import ModelError
from prefixq_engine.models.outline import check_loadable
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.engines import assert_same_answer, complete, load, rounding_error
from tests.support.stores import text, with_endings
from tests.support.tiny_models import WINDOW, gguf_parts, hf_model, write_gguf


@pytest.fixture(scope="module")
def parts():
    """Each row takes all experts, so that rounding changes no choice."""
    return gguf_parts(hf_model("gpt_oss", num_experts_per_tok=6))


def test_experts_in_mxfp4_answer_as_their_dequantised_weights(parts, tmp_path):
    metadata, tensors = parts
    raw = {name: quants.quantize(value, Type.MXFP4) for name, value in tensors.items() if "_exps.weight" in name}
    packed = {name: (value, Type.MXFP4) for name, value in raw.items()}
    plain = {name: quants.dequantize(value, Type.MXFP4) for name, value in raw.items()}
    packed_path = write_gguf(tmp_path / "packed.gguf", metadata, tensors | packed)
    plain_path = write_gguf(tmp_path / "plain.gguf", metadata, tensors | plain)
    requests = with_endings(text(0, 50), 0, 1, 2)

    exact = complete(load(packed_path), requests)
    for answer, expected in zip(exact, complete(load(plain_path), requests), strict=True):
        assert_same_answer(answer, expected)
    engine = load(packed_path, dtype="auto")
    assert not engine.backend.fallbacks
    assert rounding_error(plain_path, requests, complete(engine, requests)) < 0.02


def test_the_header_shows_a_window_in_every_other_layer(parts, tmp_path):
    kinds = check_loadable(read_gguf(write_gguf(tmp_path / "model.gguf", *parts)))
    assert [kind.window for kind in kinds] == [WINDOW, None]


@pytest.mark.parametrize(
    "missing",
    [
        "blk.1.attn_sinks.weight",
        "blk.0.attn_output.bias",
        "blk.0.ffn_gate_inp.bias",
        "blk.1.ffn_up_exps.bias",
        "gpt-oss.attention.sliding_window",
        "gpt-oss.rope.scaling.type",
    ],
)
def test_a_missing_part_is_refused_and_not_guessed(parts, missing, tmp_path):
    rest = [{name: value for name, value in part.items() if name != missing} for part in parts]
    with pytest.raises(ModelError, match=missing):
        check_loadable(read_gguf(write_gguf(tmp_path / "model.gguf", *rest)))
