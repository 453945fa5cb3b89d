"""Small models of the families whose layers differ from block to block, and their files as llama.cpp writes them."""

import re

import numpy as np

_MULTIPLIERS = {
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "logits_scaling": 0.75,
}
_GRANITE_EXPERTS = _MULTIPLIERS | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
_LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "tie_word_embeddings": False}
SHAPES = {
    "granite": _MULTIPLIERS,
    "granitemoe": _GRANITE_EXPERTS,
    "granitemoeshared": _GRANITE_EXPERTS | {"shared_intermediate_size": 64},
    "lfm2": _LFM | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": _LFM | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoehybrid": _GRANITE_EXPERTS
    | {
        "num_hidden_layers": 3,
        "layer_types": ["mamba", "attention", "mamba"],
        "shared_intermediate_size": 64,
        "mamba_n_heads": 4,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*EME",
        "head_dim": 32,
        "mamba_num_heads": 4,
        "mamba_head_dim": 24,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 32,
        "n_routed_experts": 6,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 64,
        "routed_scaling_factor": 2.5,
    },
}
ARCHITECTURES = {
    "granitemoeshared": "granitemoe",
    "lfm2_moe": "lfm2moe",
    "granitemoehybrid": "granitehybrid",
}
KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "mamba_d_conv conv_kernel",
    "ssm.state_size": "mamba_d_state ssm_state_size",
    "ssm.group_count": "mamba_n_groups n_groups",
    "ssm.time_step_rank": "mamba_n_heads mamba_num_heads",
}
"""For each key of the file, the names that it may have in a configuration."""
NAMES = {
    "embed_tokens|embeddings": "token_embd",
    "lm_head": "output",
    "model.norm|norm_f": "output_norm",
    "embedding_norm": "token_embd_norm",
    r"(mamba|mixer)\.(in|out)_proj": r"ssm_\2",
    r"(mamba|mixer)\.(norm|conv1d|dt)": r"ssm_\2",
    "A_log": "ssm_a",
    r"\.D$": "ssm_d",
    "fc1_latent": "ffn_latent_down",
    "fc2_latent": "ffn_latent_up",
    r"shared_experts.(\w+)_proj": r"ffn_\1_shexp",
    r"input_layernorm|operator_norm|\d\.norm": "attn_norm",
    "post_attention_layernorm|ffn_norm": "ffn_norm",
    r"([qk])_layernorm": r"attn_\1_norm",
    r"\.conv\.(\w+)": r"shortconv.\1",
    r"\.w1": "ffn_gate",
    r"\.w2": "ffn_down",
    r"\.w3": "ffn_up",
    "expert_bias|correction_bias": "exp_probs_b",
    r"([qkv])_proj": r"attn_\1",
    "o_proj|self_attn.out_proj": "attn_output",
    r"router|\.gate\.": "ffn_gate_inp",
    r"\.experts.(\w+)_proj": r"ffn_\1_exps",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    r"(gate|up|down)_proj": r"ffn_\1",
}
"""The first pattern that is found in a parameter's name gives its tensor's."""


def convert(model):
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    tensors = _tensors(model)
    keys = {key: getattr(config, name) for key in KEYS for name in KEYS[key].split() if hasattr(config, name)}
    if hasattr(config, "rope_parameters"):
        keys["rope.freq_base"] = float(config.rope_parameters["rope_theta"])
    if routers := [value for name, value in tensors.items() if "ffn_gate_inp" in name]:
        keys |= {"expert_count": len(routers[0]), "expert_used_count": config.num_experts_per_tok}
    if architecture == "lfm2moe":
        keys["expert_gating_func"] = 2
    if layer_types := getattr(config, "layer_types", None):
        keys["attention.head_count_kv"] = [config.num_key_value_heads * (t == "full_attention") for t in layer_types]
    for name in [name for name in tensors if "ssm_norm" in name]:
        keys["ssm.inner_size"] = tensors[name].size
        tensors[name] = tensors[name].reshape(keys["ssm.group_count"], -1)
    if architecture == "granitehybrid":
        keys["rope.scaling.finetuned"] = config.position_embedding_type == "rope"
    if architecture == "nemotron_h":
        keys |= _nemotron_keys(config)
        architecture += "_moe" if routers else ""
    own = {f"{architecture}.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture} | own, tensors


def _nemotron_keys(config):
    sizes = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    keys = {
        "feed_forward_length": [sizes.get(kind, 0) for kind in config.layer_types],
        "attention.key_length": config.head_dim,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_weights_scale": config.routed_scaling_factor,
        "moe_latent_size": config.moe_latent_size,
    }
    return {key: value for key, value in keys.items() if value is not None}


def _tensors(model):
    config = model.config
    head_size = config.hidden_size // config.num_attention_heads
    has_experts = any(".experts." in source for source in model.state_dict())
    tensors = {}
    for source, parameter in model.state_dict().items():
        name = _name(source) if has_experts else _name(source).replace("_shexp", "")
        value = parameter.numpy()
        if config.model_type.startswith("granite") and re.search(r"attn_[qk]\.", name):
            value = value.reshape(-1, 2, head_size // 2, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
        if "conv" in name and value.ndim == 3:
            value = value[:, 0]
        if name.endswith(("ssm_a.weight", "ssm_d.weight")):
            name = name.removesuffix(".weight")
            value = (-np.exp(value) if name.endswith("a") else value)[:, None]
        if "gate_up" in name:
            tensors[name.replace("_up", "")], tensors[name.replace("gate_", "")] = np.split(value, 2, axis=-2)
        elif name != "output.weight" or not config.tie_word_embeddings:
            tensors[name] = value
    return tensors


def _name(source):
    layer = re.search(r"layers\.(\d+)", source)
    name = next(found.expand(NAMES[pattern]) for pattern in NAMES if (found := re.search(pattern, source)))
    suffix = ".bias" if source.endswith("bias") else ".weight"
    return (f"blk.{layer[1]}." if layer else "") + name + suffix
