"""Small random-weight models: built by transformers, which is the oracle, and written as GGUF files."""

import json
from functools import cache
from itertools import chain, pairwise

import gguf
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.random_model import CHATML
from benchmarks.workloads import batch
from tests.support import hybrid_models
from tests.support.conversion import convert

END_OF_TEXT, IM_START, IM_END, THINK = range(4)
VOCABULARY = 512
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
}
WINDOW = 32
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_THREE_AXES = {
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5]},
}
MISTRAL_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 2048.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
SHAPES = {
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True},
    "ministral3": {"head_dim": 32, "rope_parameters": MISTRAL_YARN},
    "qwen3_vl_text": _THREE_AXES,
    "qwen3_vl_moe_text": _THREE_AXES | _EXPERTS,
    **hybrid_models.SHAPES,
    "cohere2": {"num_hidden_layers": 4, "sliding_window": WINDOW, "logit_scale": 0.7},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": WINDOW, "head_dim": 32, "query_pre_attn_scalar": 32},
    "gemma4_text": {
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        "sliding_window": WINDOW,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": VOCABULARY,
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 5.0,
    },
    "gpt_oss": {
        "max_position_embeddings": 131072,
        "head_dim": 32,
        "sliding_window": WINDOW,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
    },
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 40},
}
EXPERTS_OF_32 = {"moe_intermediate_size": 32}
EVERY_ARCHITECTURE = {
    **{name: {} for name in ("llama", "qwen2", "qwen3", "cohere2", "gemma3_text", "qwen3_5_text")},
    **dict.fromkeys(("qwen3_moe", "qwen3_next", "qwen3_5_moe_text"), EXPERTS_OF_32),
    "gpt_oss": {"intermediate_size": 32},
    "gemma4_text": EXPERTS_OF_32 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2},
}
STATE_KINDS = {"full": "llama", "window": "cohere2", "recurrent": "qwen3_5_text"}


@cache
def hf_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([line["body"]["messages"][0]["content"] for line in batch("unique")], trainer)
    assert tokenizer.get_vocab_size() == VOCABULARY
    return tokenizer


def tokenizer_metadata(**changes):
    model = json.loads(hf_tokenizer().to_str())["model"]
    fields = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": sorted(model["vocab"], key=model["vocab"].get),
        "token_type": [3, 3, 3, 4] + [1] * (VOCABULARY - 4),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "bos_token_id": IM_START,
        "eos_token_id": IM_END,
        "add_bos_token": False,
    }
    return {"tokenizer.chat_template": CHATML} | {f"tokenizer.ggml.{k}": v for k, v in (fields | changes).items()}


def hf_model(model_type, seed=0, **changes):
    """Weights are large enough, and norms and biases uneven enough, that any slip changes the logits."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **SHAPE | SHAPES.get(model_type, {}) | changes)
    model = _with_output_layer(config).float().eval()
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith(("layer_scalar", "_bias"))]
    for name, parameter in [*model.named_parameters(), *scalars]:
        if name.endswith("A_log"):  # From heads that remember for hundreds of tokens to heads that forget at once.
            parameter.data = torch.linspace(-6, 2, len(parameter))
        elif name.endswith("sinks"):  # From heads that ignore their sink to heads that see little else.
            parameter.data = torch.linspace(-2, 8, len(parameter))
        elif name.endswith("gate_up_proj_bias"):  # Some of gpt-oss's gates and ups are then clamped.
            parameter.data = torch.randn_like(parameter) * 4
        elif name.endswith("experts.down_proj") and model_type == "gpt_oss":  # Its inputs are that much larger.
            parameter.data = torch.randn_like(parameter) * 0.1 / parameter.shape[1] ** 0.5
        elif parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) * 0.2
        else:
            parameter.data = torch.randn_like(parameter) * 1.5 / parameter.shape[-1] ** 0.5
    return model


def _with_output_layer(config):
    """In transformers, Qwen3-VL's text model has one only together with its vision tower, so it borrows Qwen3's."""
    if "_vl_" not in config.model_type:
        return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SHAPE))
    model.model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    model.config = config
    return model


def without_choice(model_type):
    """Each row takes all experts. Otherwise bfloat16 changes some choices, in transformers too, and hides the rest."""
    changes = EVERY_ARCHITECTURE[model_type]
    return hf_model(model_type, **changes | ({"num_experts_per_tok": 6, "top_k_experts": 6} if changes else {}))


def hf_logprobs(model, prompt, answer):
    """The logprob of each token of `answer`, and the tokens that the model likes best at those positions."""
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *answer[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(answer)), answer].tolist(), logits.argmax(-1).tolist()


def gguf_parts(model):
    is_hybrid = model.config.model_type in hybrid_models.SHAPES
    metadata, tensors = hybrid_models.convert(model) if is_hybrid else convert(model)
    return metadata | tokenizer_metadata(), tensors


def write_gguf(path, metadata, tensors, **writer_options):
    """A tensor is an array, or raw bytes with their type."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **writer_options)
    for key, value in metadata.items():
        if key != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, value in tensors.items():
        raw, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, np.ascontiguousarray(raw), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_quantised(path, model):
    """In Q8_0, where a matrix's size allows. As in llama.cpp's files, routers stay as they are."""
    (metadata, tensors), q8_0 = gguf_parts(model), gguf.GGMLQuantizationType.Q8_0
    fitting = {
        n: v
        for n, v in tensors.items()
        if v.ndim > 1 and "bias" not in n and v.shape[-1] % 32 == 0 and "gate_inp" not in n
    }
    return write_gguf(path, metadata, tensors | {n: (gguf.quants.quantize(v, q8_0), q8_0) for n, v in fitting.items()})


def write_parrot(path, follows):
    """A model that answers each token with a chosen next one, to test what happens when it says certain things."""
    metadata, tensors = gguf_parts(hf_model("llama", num_hidden_layers=1))
    return write_gguf(path, metadata, _parrot(tensors, follows))


def write_speaker(path, scripts, template):
    """A parrot whose vocabulary also has each phrase of the `scripts`, and which says the rest of one after its first.

    A phrase has one successor, so scripts that share one go on alike. Every script ends with <|im_end|>.
    """
    fields = tokenizer_metadata()
    tokens, types = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    added = [phrase for phrase in dict.fromkeys(chain(*scripts)) if phrase not in tokens]
    tokens, types = tokens + added, types + [4] * len(added)
    metadata, tensors = gguf_parts(hf_model("llama", num_hidden_layers=1, vocab_size=len(tokens)))
    metadata |= tokenizer_metadata(tokens=tokens, token_type=types) | {"tokenizer.chat_template": template}
    pairs = (pairwise(map(tokens.index, [*script, "<|im_end|>"])) for script in scripts)
    return write_gguf(path, metadata, _parrot(tensors, dict(chain.from_iterable(pairs))))


def _parrot(tensors, follows):
    tensors = {name: np.ones_like(value) if "norm" in name else np.zeros_like(value) for name, value in tensors.items()}
    for dimension, (token, following) in enumerate(follows.items()):
        tensors["token_embd.weight"][token, dimension] = 1
        tensors["output.weight"][following, dimension] = 10
    return tensors
