"""The metadata and tensor shapes of every architecture, from a few sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from prefixq_engine.models.registry import ARCHITECTURES, WINDOWED

Tensors = dict[str, tuple[int, ...]]
DELTA_SIZE, TAPS, WINDOW, PER_LAYER = 128, 4, 64, 64
MAMBA_HEAD = 64


@dataclass(frozen=True)
class Shape:
    architecture: str
    metadata: Mapping[str, object]
    vocabulary: int
    width: int
    blocks: Sequence[Mapping[str, tuple[int, ...]]]
    others: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Further tensors outside the blocks. Without an `output.weight`, the output head is tied to the embeddings."""
    output_norm: str = "output_norm"

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        shapes = {
            "token_embd.weight": (self.vocabulary, self.width),
            f"{self.output_norm}.weight": (self.width,),
            **self.others,
        }
        for layer, block in enumerate(self.blocks):
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
        return shapes


@dataclass(frozen=True)
class Sizes:
    """The defaults are shared by the small models, since each new shape costs compilations."""

    architecture: str
    heads: int = 2
    kv_heads: int = 1
    head_size: int = 256
    layers: int = 2
    width: int = 256
    inner: int = 512
    vocabulary: int = 1024
    tied: bool = True
    key_heads: int = 2
    """Of DeltaNet, which has twice as many value heads."""
    period: int = 2
    """The last of so many layers has full attention, where the others have a window or DeltaNet."""
    experts: int = 8
    used_experts: int = 4
    """For the architectures that have experts. With fewer in use, a choice that rounding changes weighs more."""

    @property
    def routed(self) -> bool:
        return self.architecture.endswith(("moe", "hybrid", "next", "gemma4", "gpt-oss"))

    @property
    def hybrid(self) -> bool:
        return ARCHITECTURES[self.architecture] == "qwen_hybrid"


_QWEN3 = Sizes("qwen3", 4, 2, 128, tied=False)
_SPECIAL = [
    Sizes("llama", 6, 2, 64),
    Sizes("mistral3", 6, 2, 64),
    Sizes("qwen2", 6, 2, 64),
    _QWEN3,
    replace(_QWEN3, architecture="qwen3moe"),
    replace(_QWEN3, architecture="qwen3vl"),
    replace(_QWEN3, architecture="qwen3vlmoe"),
    Sizes("granite", 6, 2, 64, tied=False),
    Sizes("granitemoe", 6, 2, 64, tied=False),
    Sizes("granitehybrid", 6, 2, 64, tied=False),
    Sizes("nemotron_h", 6, 2, 64, tied=False),
    Sizes("nemotron_h_moe", 6, 2, 64, tied=False),
    Sizes("lfm2", 4, 2, 128, tied=False),
    Sizes("lfm2moe", 4, 2, 128, tied=False),
    Sizes("cohere2", 4, 2, 128),
    Sizes("gemma4", layers=4),
    Sizes("gpt-oss", 6, 2, 64, tied=False),
]
SMALL = {name: Sizes(name) for name in ARCHITECTURES} | {sizes.architecture: sizes for sizes in _SPECIAL}
REAL = {
    "Qwen3.5-35B-A3B": Sizes(
        "qwen35moe", 16, 2, 256, 40, 2048, 512, 248_320, tied=False, key_heads=16, period=4, experts=256, used_experts=8
    ),
    "Qwen3-8B": Sizes("qwen3", 32, 8, 128, 36, 4096, 12288, 151_936, tied=False),
    "Qwen3.5-4B": Sizes("qwen35", 16, 4, 256, 32, 2560, 9216, 248_320, key_heads=16, period=4),
}


def shape_of(sizes: Sizes) -> Shape:
    name, width = sizes.architecture, sizes.width
    metadata: dict[str, object] = {
        "block_count": sizes.layers,
        "context_length": 32_768,
        "embedding_length": width,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_size,
        "attention.layer_norm_epsilon" if name == "cohere2" else "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    others: Tensors = {} if sizes.tied else {"output.weight": (sizes.vocabulary, width)}
    if sizes.routed:
        metadata |= {"expert_count": sizes.experts, "expert_used_count": sizes.used_experts}
    if ARCHITECTURES[name] in WINDOWED:
        metadata |= {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": sizes.period}
    if sizes.hybrid:
        metadata |= {
            "rope.dimension_count": sizes.head_size // 4,
            "ssm.conv_kernel": TAPS,
            "ssm.state_size": DELTA_SIZE,
            "ssm.group_count": sizes.key_heads,
            "ssm.time_step_rank": 2 * sizes.key_heads,
            "ssm.inner_size": 2 * sizes.key_heads * DELTA_SIZE,
            "full_attention_interval": sizes.period,
        }
    if name == "mistral3":
        metadata |= {"attention.temperature_scale": 0.1, "rope.scaling.original_context_length": WINDOW}
    if name == "gpt-oss":
        metadata |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 8.0,
            "rope.scaling.original_context_length": 4096,
        }
    if ARCHITECTURES[name] == "granite":
        metadata |= {"embedding_scale": 6.0, "residual_scale": 0.5, "attention.scale": 0.05, "logit_scale": 2.0}
    if name == "cohere2":
        metadata["logit_scale"] = 1.0
    if name == "gemma4":
        metadata |= {
            "attention.key_length": 2 * sizes.head_size,
            "attention.key_length_swa": sizes.head_size,
            "attention.shared_kv_layers": sizes.period,
            "embedding_length_per_layer_input": PER_LAYER,
            "final_logit_softcapping": 30.0,
        }
        others |= {
            "per_layer_token_embd.weight": (sizes.vocabulary, sizes.layers * PER_LAYER),
            "per_layer_model_proj.weight": (sizes.layers * PER_LAYER, width),
            "per_layer_proj_norm.weight": (PER_LAYER,),
            "rope_freqs.weight": (sizes.head_size,),
        }
    full = [(layer + 1) % sizes.period == 0 for layer in range(sizes.layers)]
    if ARCHITECTURES[name] == "lfm":
        metadata |= {"attention.head_count_kv": [sizes.kv_heads * each for each in full], "shortconv.l_cache": TAPS}
        biases: Tensors = {"exp_probs_b.bias": (sizes.experts,)} if sizes.routed else {}
        mixers = [_attention(sizes, each) if each else _short_convolution(width) for each in full]
        blocks = [_named(each | _rest(sizes) | biases) for each in mixers]
        return Shape(name, metadata, sizes.vocabulary, width, blocks, others, output_norm="token_embd_norm")
    if name == "granitehybrid" or ARCHITECTURES[name] == "nemotron":
        own, blocks = _with_mamba(sizes, full)
        return Shape(name, metadata | own, sizes.vocabulary, width, [_named(each) for each in blocks], others)
    mixers = [_delta_net(sizes) if sizes.hybrid and not each else _attention(sizes, each) for each in full]
    return Shape(name, metadata, sizes.vocabulary, width, [_named(each | _rest(sizes)) for each in mixers], others)


def _named(tensors: Tensors) -> Tensors:
    return {
        name if "." in name or name in ("ssm_a", "ssm_d") else f"{name}.weight": shape
        for name, shape in tensors.items()
    }


def _attention(sizes: Sizes, full: bool) -> Tensors:
    name, width = sizes.architecture, sizes.width
    wide = name == "gemma4" and full  # Such a layer's values are its keys.
    size = sizes.head_size * (1 + wide)
    rows = {"q": sizes.heads * (1 + sizes.hybrid), "k": sizes.kv_heads} | ({} if wide else {"v": sizes.kv_heads})
    tensors: Tensors = {f"attn_{part}": (heads * size, width) for part, heads in rows.items()}
    if name == "gpt-oss":
        tensors |= {"attn_sinks": (sizes.heads,), "attn_output.bias": (width,)}
    if name in ("qwen2", "gpt-oss"):
        tensors |= {f"attn_{part}.bias": (heads * size,) for part, heads in rows.items()}
    if not name.startswith(("llama", "mistral3", "qwen2", "cohere2", "gpt-oss", "granite", "nemotron")):
        tensors |= {"attn_q_norm": (size,), "attn_k_norm": (size,)}
    return tensors | {"attn_output": (width, sizes.heads * size)}


def _delta_net(sizes: Sizes) -> Tensors:
    width, heads = sizes.width, 2 * sizes.key_heads
    values = heads * DELTA_SIZE
    rates = {"ssm_ba": 2 * heads} if sizes.architecture == "qwen3next" else {"ssm_alpha": heads, "ssm_beta": heads}
    return {
        **{name: (rows, width) for name, rows in {"attn_qkv": 2 * values, "attn_gate": values, **rates}.items()},
        "ssm_conv1d": (2 * values, TAPS),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm": (DELTA_SIZE,),
        "ssm_out": (width, values),
    }


def _with_mamba(sizes: Sizes, full: list[bool]) -> tuple[dict[str, object], list[Tensors]]:
    """The further metadata and the blocks of Granite's hybrid, or of Nemotron-H, which has two blocks for each."""
    heads, groups = 4 * sizes.key_heads, sizes.key_heads
    inner = heads * MAMBA_HEAD
    channels = inner + 2 * groups * DELTA_SIZE
    mamba: Tensors = {
        "ssm_in": (inner + channels + heads, sizes.width),
        "ssm_conv1d": (channels, TAPS),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm": (groups, inner // groups),
        "ssm_out": (sizes.width, inner),
    }
    metadata: dict[str, object] = {
        "ssm.conv_kernel": TAPS,
        "ssm.state_size": DELTA_SIZE,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
        "rope.scaling.finetuned": False,
    }
    mixers = [_attention(sizes, each) if each else mamba for each in full]
    if sizes.architecture == "granitehybrid":
        blocks = [mixer | _rest(sizes) for mixer in mixers]
    else:
        parts = [part for mixer in mixers for part in (mixer, _ungated_network(sizes))]
        blocks = [part | {"attn_norm": (sizes.width,)} for part in parts]
        metadata |= {
            "block_count": len(blocks),
            "feed_forward_length": [0, sizes.inner] * len(mixers),
            "expert_weights_norm": True,
            "expert_weights_scale": 1.5,
        }
    metadata["attention.head_count_kv"] = [sizes.kv_heads * ("attn_k" in block) for block in blocks]
    return metadata, blocks


def _ungated_network(sizes: Sizes) -> Tensors:
    parts = {"ffn_up": (sizes.inner, sizes.width), "ffn_down": (sizes.width, sizes.inner)}
    if not sizes.routed:
        return dict(parts)
    return {
        **{f"{name}_shexp": shape for name, shape in parts.items()},
        **{f"{name}_exps": (sizes.experts, *shape) for name, shape in parts.items()},
        "ffn_gate_inp": (sizes.experts, sizes.width),
        "exp_probs_b.bias": (sizes.experts,),
    }


def _short_convolution(width: int) -> Tensors:
    parts = {"in_proj": (3 * width, width), "conv": (width, TAPS), "out_proj": (width, width)}
    return {f"shortconv.{part}.weight": shape for part, shape in parts.items()}


def _rest(sizes: Sizes) -> Tensors:
    """A block's norms and networks."""
    name, width, inner = sizes.architecture, sizes.width, sizes.inner

    def network(suffix: str = "", *stack: int) -> Tensors:
        parts = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"ffn_{part}{suffix}": (*stack, *shape) for part, shape in parts.items()}

    norms = {"cohere": "", "gemma": "post_attention ffn post_ffw", "qwen_hybrid": "post_attention"}
    norms["gpt_oss"] = "post_attention"
    tensors: Tensors = {f"{norm}_norm": (width,) for norm in ["attn", *norms.get(ARCHITECTURES[name], "ffn").split()]}
    if not sizes.routed:
        return tensors | network()
    tensors["ffn_gate_inp"] = (sizes.experts, width)
    if name == "gpt-oss":
        tensors["ffn_gate_inp.bias"] = (sizes.experts,)
        tensors |= {f"{matrix}.bias": shape[:2] for matrix, shape in network("_exps", sizes.experts).items()}
    if name != "gemma4":
        shared = network("_shexp") | {"ffn_gate_inp_shexp": (width,)} if sizes.hybrid else {}
        return tensors | network("_exps", sizes.experts) | shared
    vectors = "post_ffw_norm_1 pre_ffw_norm_2 post_ffw_norm_2 post_norm ffn_gate_inp.scale".split()
    return {
        **tensors,
        **network(),
        **dict.fromkeys(vectors, (width,)),
        "ffn_gate_up_exps": (sizes.experts, 2 * inner, width),
        "ffn_down_exps": (sizes.experts, width, inner),
        "ffn_down_exps.scale": (sizes.experts,),
        "inp_gate": (PER_LAYER, width),
        "proj": (width, PER_LAYER),
        "layer_output_scale": (1,),
    }
