"""The metadata and tensors that llama.cpp's converter would write for a model of transformers."""

import gguf
import numpy as np

ARCHITECTURES = {
    "qwen3_moe": "qwen3moe",
    "ministral3": "mistral3",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_vl_moe_text": "qwen3vlmoe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gpt_oss": "gpt-oss",
    "mixtral": "llama",
}
RENAMED = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_qkvz.weight": "ssm_in.weight",
}
YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "attention_factor": "yarn_attn_factor",
    "mscale_all_dim": "yarn_log_multiplier",
}


def convert(model):
    """Experts come out fused, and Qwen3-Next with the older `ssm_in`."""
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    layers = [
        config.per_layer_config[n] if architecture == "gemma4" else config for n in range(config.num_hidden_layers)
    ]
    head_size = getattr(layers[-1], "head_dim", None) or config.hidden_size // config.num_attention_heads
    tensors = _gpt_oss_tensors(model) if architecture == "gpt-oss" else _tensors(model, architecture, head_size)
    shape = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": getattr(config, "intermediate_size", 0),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": layers[0].num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_eps", None),
        "logit_scale": getattr(config, "logit_scale", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
        **_rope(config.rope_parameters, head_size),
    }
    if routers := [value for name, value in tensors.items() if name.endswith("ffn_gate_inp.weight")]:
        used = config.top_k_experts if architecture == "gemma4" else config.num_experts_per_tok
        shape |= {"expert_count": len(routers[0]), "expert_used_count": used}
    if architecture in ("cohere2", "gemma3", "gemma4", "gpt-oss"):
        shape["attention.sliding_window"] = config.sliding_window
    if architecture == "gemma4":
        shape |= {
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.key_length_swa": layers[0].head_dim,
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
            "rope.dimension_count": head_size,
        }
        tensors["rope_freqs.weight"] = np.where(np.arange(head_size // 2) < head_size // 8, 1, 1e30).astype("f4")
    if hasattr(config, "linear_num_key_heads"):
        shape |= {
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "full_attention_interval": config.layer_types.index("full_attention") + 1,
        }
    own = {f"{architecture}.{key}": value for key, value in shape.items() if value is not None}
    return {"general.architecture": architecture} | own, tensors


def _rope(parameters, head_size):
    local, parameters = parameters.get("sliding_attention"), parameters.get("full_attention", parameters)
    keys = {
        "rope.freq_base": float(parameters["rope_theta"]),
        "attention.temperature_scale": parameters.get("llama_4_scaling_beta"),
        "rope.freq_base_swa": local and float(local["rope_theta"]),
        "rope.dimension_count": int(head_size * parameters.get("partial_rotary_factor", 1)),
    }
    if "mrope_section" in parameters:
        keys["rope.dimension_sections"] = [*parameters["mrope_section"], 0]
    if parameters["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": parameters["rope_type"], "rope.scaling.factor": parameters["factor"]}
        keys |= {f"rope.scaling.{ours}": parameters.get(theirs) for theirs, ours in YARN_KEYS.items()}
    return keys


def _tensors(model, architecture, head_size):
    config = model.config
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    tensors = {}
    for source, parameter in [*model.named_parameters(), *scalars]:
        value = parameter.detach().numpy()
        renamed = [f"blk.{source.split('.')[2]}.{name}" for end, name in RENAMED.items() if source.endswith(end)]
        source = source.replace("mlp.gate.", "block_sparse_moe.gate.") if config.model_type == "mixtral" else source
        name = renamed[0] if renamed else names.get_name(source, try_suffixes=(".weight", ".bias"))
        if architecture in ("llama", "mistral3") and (".attn_q." in name or ".attn_k." in name):
            value = value.reshape(-1, 2, head_size // 2, *value.shape[1:]).swapaxes(1, 2).reshape(value.shape)
        if architecture in ("gemma3", "qwen3next", "qwen35", "qwen35moe") and "norm" in name and "ssm" not in name:
            value = value + 1
        value = -np.exp(value) if name.endswith("ssm_a") else value[:, 0] if "conv1d" in name else value
        tensors[name] = _tile_value_heads(config, name, value) if architecture.startswith("qwen35") else value
    return tensors


def _gpt_oss_tensors(model):
    """In transformers, its experts are transposed, and each gate is followed by its up."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, model.config.num_hidden_layers)
    tensors = {}
    for source, parameter in model.named_parameters():
        value = parameter.detach().numpy()
        if ".experts." in source:
            value, end = (value, "bias") if source.endswith("bias") else (value.swapaxes(1, 2), "weight")
            parts = {"down": value} if "down" in source else {"gate": value[:, ::2], "up": value[:, 1::2]}
            tensors |= {f"blk.{source.split('.')[2]}.ffn_{part}_exps.{end}": own for part, own in parts.items()}
        else:
            source = source.replace("sinks", "sinks.weight")
            tensors[names.get_name(source, try_suffixes=(".weight", ".bias"))] = value
    return tensors


def _tile_value_heads(config, name, value):
    """From "the value heads of one key head are neighbours" to "value head j has key head j mod their number"."""
    key_heads, heads = config.linear_num_key_heads, config.linear_num_value_heads
    part = name.split(".")[2] if name.startswith("blk.") else ""
    if part == "ssm_out":
        return _tile_value_heads(config, "blk.0.attn_gate", value.T).T
    if part not in ("attn_qkv", "ssm_conv1d", "attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return value
    first = 2 * key_heads * config.linear_key_head_dim if part in ("attn_qkv", "ssm_conv1d") else 0
    tiled = value[first:].reshape(key_heads, heads // key_heads, -1).swapaxes(0, 1).reshape(value[first:].shape)
    return np.concatenate([value[:first], tiled])
