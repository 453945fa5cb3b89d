"""Which embedding models are taken, from GGUF files and from sentence-transformers' folders."""

import json

import numpy as np
import pytest
from gguf import PoolingType
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors

from prefixq.protocol.errors import RequestError
from prefixq_engine.errors import ModelError
from prefixq_engine.weights.source import resolve
from tests.support.bodies import Answering
from tests.support.commands import invoke
from tests.support.embeddings import hf_embedding
from tests.support.engines import complete, load, logprobs, request
from tests.support.tiny_models import END_OF_TEXT, IM_END, gguf_parts, hf_logprobs, hf_model, hf_tokenizer, write_gguf

TEXT = "It's the parcel that came 12 days late."
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LAST = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}


def qwen_tokenizer():
    """As Qwen3-Embedding's, it appends another token than the EOS that its settings name."""
    tokenizer = Tokenizer.from_str(hf_tokenizer().to_str())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated"), to_bytes])
    ending = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", END_OF_TEXT)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), ending])
    return tokenizer


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def save(model, folder, pooling=None, modules=("Transformer", "Pooling", "Normalize")):
    model.save_pretrained(folder)
    qwen_tokenizer().save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>"})
    if pooling:
        listed = [
            {"path": f"{at}_{name}", "type": f"sentence_transformers.models.{name}"} for at, name in enumerate(modules)
        ]
        write_json(folder / "modules.json", listed)
        write_json(folder / "1_Pooling" / "config.json", pooling)
    return str(folder)


@pytest.mark.parametrize("model_type", ["qwen3", "llama"])
def test_a_sentence_transformers_folder_embeds_as_transformers_with_the_pooling_that_it_names(model_type, tmp_path):
    model, tokens = hf_model(model_type), qwen_tokenizer().encode(TEXT).ids
    assert tokens[-1] == END_OF_TEXT
    folder = save(model.base_model, tmp_path, LAST)
    for pooling in ("last", "mean"):
        [entry] = Answering(resolve(folder)).embed(TEXT)["data"]
        assert entry["embedding"] == pytest.approx(hf_embedding(model, tokens, pooling), abs=1e-4)
        write_json(tmp_path / "1_Pooling" / "config.json", {"pooling_mode": "mean"})


def test_a_folder_without_its_output_layer_embeds_and_writes_no_text(tmp_path):
    model = hf_model("llama")
    save(model.base_model, tmp_path)
    hf_tokenizer().save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", {"eos_token": "<|im_end|>", "add_eos_token": True})
    answering = Answering(resolve(str(tmp_path)))
    [entry] = answering.embed(TEXT, pooling="last")["data"]
    tokens = [*hf_tokenizer().encode(TEXT).ids, IM_END]
    assert entry["embedding"] == pytest.approx(hf_embedding(model, tokens, "last"), abs=1e-4)
    with pytest.raises(RequestError, match="without an output layer"):
        answering.complete(TEXT)


def test_a_qwen3_folder_with_tied_weights_answers_as_transformers(tmp_path):
    model, prompt = hf_model("qwen3", tie_word_embeddings=True), list(range(9, 40))
    path = resolve(save(model, tmp_path))
    [answer] = complete(load(path), [request(0, prompt)])
    assert logprobs(answer) == pytest.approx(hf_logprobs(model, prompt, answer.tokens)[0], abs=2e-3)
    usage = Answering(path).complete(TEXT, max_tokens=1)["usage"]
    assert usage["prompt_tokens"] == len(qwen_tokenizer().encode(TEXT, add_special_tokens=False).ids)


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "cls_token pooling"),
        ("1_Pooling/config.json", {"pooling_mode": ["lasttoken", "max"]}, "lasttoken and max pooling"),
        ("1_Pooling/config.json", {"pooling_mode_weightedmean_tokens": True}, "weightedmean_tokens pooling"),
        ("1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        ("modules.json", [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}], "Dense"),
        ("modules.json", [{"path": "1_Pooling", "type": "custom.Pooling"}], "custom.Pooling"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("config.json", {"model_type": "xlm-roberta"}, "xlm-roberta encoder"),
        ("config.json", {"model_type": "qwen3", "is_causal": False}, "qwen3 encoder"),
        ("config.json", {"model_type": "llama", "auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
    ],
)
def test_a_folder_with_a_step_that_would_be_left_out_is_refused_by_its_name(name, content, named, tmp_path):
    folder = save(hf_model("qwen3", num_hidden_layers=1).base_model, tmp_path, LAST)
    write_json(tmp_path / name, content)
    with pytest.raises(ModelError, match=named):
        resolve(folder)


@pytest.mark.parametrize(
    ("changes", "added_tensor", "named"),
    [
        ({"general.architecture": "nomic-bert"}, None, "nomic-bert encoder"),
        ({"general.architecture": "gemma-embedding"}, None, "gemma-embedding encoder"),
        ({"qwen3.attention.causal": False}, None, "qwen3.attention.causal"),
        ({"qwen3.pooling_type": PoolingType.CLS.value}, None, "CLS pooling"),
        ({"qwen3.pooling_type": PoolingType.RANK.value}, "cls.output.weight", "RANK pooling"),
        ({"qwen3.pooling_type": PoolingType.LAST.value}, "dense_2.weight", "dense_2.weight"),
    ],
)
def test_pull_refuses_encoders_and_rerankers_by_name(changes, added_tensor, named, tmp_path):
    metadata, tensors = gguf_parts(hf_model("qwen3", num_hidden_layers=1))
    tensors |= {added_tensor: np.ones((2, 64), np.float32)} if added_tensor else {}
    result = invoke("pull", write_gguf(tmp_path / "m.gguf", metadata | changes, tensors))
    assert result.exit_code != 0
    assert named in result.stderr
    assert "use a decoder" in result.stderr
