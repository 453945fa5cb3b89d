from functools import cache

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from prefixq_engine.engine import Engine
from prefixq_engine.errors import ModelError
from prefixq_engine.settings import EngineSettings
from prefixq_engine.weights.gguf_file import StoredTensor, read_gguf
from tests.support import harmony
from tests.support.commands import invoke
from tests.support.tiny_models import gguf_parts, hf_model, write_gguf

ONES = np.ones(1, np.float32)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 8192}


@pytest.fixture(autouse=True)
def _no_weights_are_read(monkeypatch):
    monkeypatch.setattr(StoredTensor, "read_rows", lambda *_: pytest.fail("a weight was read"))


@cache
def parts(model_type):
    return gguf_parts(hf_model(model_type))


def write_changed(path, model_type, changes):
    """`changes` has tensors, and metadata without the architecture's name. None deletes."""
    metadata, tensors = map(dict, parts(model_type))
    for key, value in changes.items():
        if key.endswith((".weight", ".scale")):
            tensors[key] = value
        else:
            is_own = not key.startswith(("general.", "tokenizer."))
            metadata[f"{metadata['general.architecture']}.{key}" if is_own else key] = value
    kept = ({key: value for key, value in each.items() if value is not None} for each in (metadata, tensors))
    return write_gguf(path, *kept)


def findings(path, *options):
    result = invoke("pull", path, *options)
    assert (result.exit_code, result.stdout) == (0, f"{path}\n")
    return {line[:14].strip(): line[14:] for line in result.stderr.splitlines()}


def zeros(type_name, rows, columns):
    kind = GGMLQuantizationType[type_name]
    block_elements, block_bytes = GGML_QUANT_SIZES[kind]
    return np.zeros((rows, columns // block_elements * block_bytes), np.uint8), kind


def test_pull_says_what_the_model_is(tmp_path):
    tokens = parts("qwen3_5_text")[0]["tokenizer.ggml.tokens"]
    changes = {
        "tokenizer.ggml.tokens": ["</think>", *tokens[1:]],
        "tokenizer.chat_template": "{{ messages }}{{ tools }}<tool_call><function=",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    assert findings(write_changed(tmp_path / "m.gguf", "qwen3_5_text", changes)) == {
        "architecture": "qwen35",
        "state": "recurrent in 2 layers, full attention in 1 layer",
        "context": "32,768 tokens",
        "memory": "815.5 KiB for the weights on a CPU (789.2 KiB in float32)",
        "cache": "256 B for each token, and 15.75 KiB for each sequence",
        "template": "the file's",
        "thinking": "between <think> and </think>",
        "tool format": "xml",
        "sampling": "the file suggests temp 0.6, top_k 20; only what a request sets is applied",
    }


def test_pull_says_what_the_model_and_the_machine_lack(tmp_path, monkeypatch):
    monkeypatch.setattr("prefixq_engine.machine.memory_bytes", lambda: 1024)
    found = findings(write_changed(tmp_path / "m.gguf", "cohere2", {"tokenizer.chat_template": None}))
    assert found["state"] == "window of 32 tokens in 3 layers, full attention in 1 layer"
    assert [found[name][:4] for name in ("template", "thinking", "tool format")] == ["none"] * 3
    assert "only 1 KiB of memory" in found["warning"]


def test_pull_names_harmony(tmp_path):
    own = parts("qwen3")[0]["tokenizer.ggml.tokens"]
    tokens = own[: -len(harmony.MARKERS)] + harmony.MARKERS
    changes = {"tokenizer.chat_template": harmony.TEMPLATE, "tokenizer.ggml.tokens": tokens}
    changes["tokenizer.ggml.merges"] = parts("qwen3")[0]["tokenizer.ggml.merges"][: -len(harmony.MARKERS)]
    found = findings(write_changed(tmp_path / "m.gguf", "qwen3", changes))
    assert (found["thinking"], found["tool format"]) == ("in Harmony's analysis channel", "harmony")


def test_pull_names_the_template_that_chats_will_get(tmp_path):
    for_tools = {"tokenizer.chat_template.tool_use": "{{ messages }}{{ tools }}<tool_call>"}
    path = write_changed(tmp_path / "named.gguf", "qwen3", for_tools)
    assert findings(path)["tool format"] == "json"

    own = tmp_path / "own.jinja"
    own.write_text("{{ messages }}")
    found = findings(path, "--chat-template", own)
    assert (found["template"], found["tool format"]) == (str(own), "none that is supported")

    tokens = ["<start_of_turn>", *parts("gemma3_text")[0]["tokenizer.ggml.tokens"][1:]]
    as_ollamas = {"tokenizer.chat_template": None, "tokenizer.ggml.tokens": tokens}
    assert findings(write_changed(tmp_path / "ollama.gguf", "gemma3_text", as_ollamas))["template"] == "built in"


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("qwen3", {"blk.1.ffn_up.weight": None}, "lacks the tensor blk.1.ffn_up.weight"),
        ("qwen3", {"blk.1.attn_sinks.weight": ONES}, "does not use (blk.1.attn_sinks.weight)"),
        ("qwen3", {"output_norm.weight": ONES}, "output_norm.weight has shape"),
        ("qwen3", {"blk.1.ffn_up.weight": zeros("Q8_1", 96, 64)}, "type Q8_1"),
        ("qwen3", {"blk.1.ffn_up.weight": zeros("NVFP4", 96, 64), "blk.1.ffn_up.scale": ONES}, "NVFP4"),
        ("qwen3", {"token_embd.weight": zeros("Q8_0", 500, 64)}, "embeddings for only 500"),
        ("qwen3", {"attention.head_count": 0}, "attention.head_count"),
        ("qwen3", {"rope.freq_base": None}, "lacks the metadata qwen3.rope.freq_base"),
        ("qwen3", YARN | {"rope.scaling.beta_fast": 64.0}, "sets qwen3.rope.scaling.beta_fast"),
        ("qwen3", YARN | {"rope.scaling.yarn_attn_factor": 0.8782488}, "yarn_attn_factor to 0.8782"),
        ("qwen3", YARN | {"rope.scaling.factor": None}, "rope.scaling.factor"),
        ("qwen3", YARN | {"rope.scaling.original_context_length": None}, "original_context_length"),
        ("qwen3", {"norm_top_k_prob": False}, "norm_top_k_prob"),
        ("cohere2", {"logit_scale": None}, "cohere2.logit_scale"),
        ("cohere2", {"rope.freq_base_swa": 123.0}, "cohere2.rope.freq_base_swa"),
        ("gemma4_text", {"rope_freqs.weight": None}, "rope_freqs.weight"),
    ],
)
def test_pull_and_the_engine_refuse_alike_from_the_header(model_type, changes, named, tmp_path):
    path = write_changed(tmp_path / "m.gguf", model_type, changes)
    with pytest.raises(ModelError) as refusal:
        Engine(read_gguf(path), EngineSettings())
    assert named in str(refusal.value)
    result = invoke("pull", path)
    assert (result.exit_code, result.stdout, result.stderr) == (2, "", f"error: {refusal.value}\n")
