"""The random models have the shapes that they are named for, and run."""

import math
from dataclasses import replace

from gguf import GGMLQuantizationType as Type

from benchmarks.gpu_check.prompts import vocabulary
from benchmarks.gpu_check.shapes import SMALL, shape_of
from benchmarks.random_model import SHAPES, write_random_model
from prefixq_engine.weights.gguf_file import read_gguf
from tests.support.engines import complete, load, logprobs, request


def test_the_expert_slice_has_three_recurrent_layers_and_one_of_attention():
    tensors = SHAPES["expert-slice"].tensors
    assert [f"blk.{layer}.ssm_a" in tensors for layer in range(4)] == [True, True, True, False]
    assert tensors["blk.0.attn_qkv.weight"] == ((2 * 16 + 32) * 128, 2048)
    assert tensors["blk.3.attn_k.weight"] == (2 * 256, 2048)
    assert tensors["blk.3.ffn_up_exps.weight"] == (256, 512, 2048)


def test_a_random_expert_model_has_distinct_experts_and_says_only_padding(tmp_path):
    path = tmp_path / "model.gguf"
    write_random_model(
        path, shape_of(replace(SMALL["qwen35moe"], tied=False, vocabulary=2048)), vocabulary(), Type.Q4_0
    )
    experts = read_gguf(path).tensors["blk.0.ffn_up_exps.weight"]
    assert experts.type == Type.Q4_0
    assert len({expert.tobytes() for expert in experts.dequantize()}) == experts.shape[0]

    (answer,) = complete(load(path, dtype="auto"), [request(0, [5, 6, 7])])
    assert all(map(math.isfinite, logprobs(answer)))
    assert min(answer.tokens) >= len(vocabulary()["tokenizer.ggml.tokens"])
