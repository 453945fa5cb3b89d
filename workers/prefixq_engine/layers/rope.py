"""Rotary position embedding (RoPE)."""

import math
from functools import cache

import torch
from torch import Tensor

from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.step import Step
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.weights import Weights
from prefixq_engine.weights.gguf_file import GGUFFile


class Rope:
    def __init__(self, frequencies: Tensor, *, halves: bool, magnitude: float = 1.0) -> None:
        """`frequencies` are radians per position, one for each rotated pair of dimensions.

        With `halves`, the file pairs dimension i with i + size / 2, and not with its neighbour. Each rotated pair is
        also multiplied by `magnitude`.
        """
        self.pairs = len(frequencies)
        self._halves = halves
        self.on = cache(lambda backend: PlacedRope(backend, frequencies, magnitude))
        """Takes a backend. All layers on one device get the same, and so compute a step's rotations once."""

    def order(self, head_size: int) -> Tensor:
        """A head's dimensions with each pair side by side. Reordering queries and keys alike changes no score."""
        order = torch.arange(head_size)
        if self._halves:
            rotated = 2 * self.pairs
            order[:rotated] = torch.arange(rotated).view(2, -1).T.flatten()  # 0, pairs, 1, pairs + 1, ...
        return order


class PlacedRope:
    def __init__(self, backend: Backend, frequencies: Tensor, magnitude: float) -> None:
        self._backend = backend
        self._frequencies = frequencies.to(backend.device)
        self._magnitude = magnitude

    def rotate_(self, heads: Tensor, step: Step) -> None:
        """Rotates the step's `heads`, [rows, heads, size], in place. Their dimensions must be in `Rope.order`."""
        self._backend.rotate_(heads, step.once(self, lambda: self._rotations(step.positions)))

    def _rotations(self, positions: Tensor) -> Tensor:
        angles = positions[:, None].float() * self._frequencies  # [rows, pairs]
        return self._backend.cos_sin(angles).mul_(self._magnitude)  # [rows, pairs, 2]


def read_rope(weights: Weights, head_size: int, *, halves: bool, rounded_ramp: bool = True) -> Rope:
    """With the file's scaling applied. Raises ModelError for a scaling other than linear or YaRN.

    `rounded_ramp` is whether YaRN's ramp begins and ends at whole pairs, which files do not record.
    """
    file = weights.file
    size = file.get("rope.dimension_count", head_size)
    # Only Llama has files from before there was a key for the base, which was then always the same.
    base = file.get("rope.freq_base", 10000.0) if file.architecture == "llama" else file.require("rope.freq_base")
    frequencies = _frequencies(size, base)
    divisors = weights.optional("rope_freqs.weight", size // 2)
    if divisors is not None:
        frequencies /= divisors

    scaling = file.get("rope.scaling.type", "linear")
    factor = file.get("rope.scaling.factor") or file.get("rope.scale_linear") or 1.0
    magnitude = 1.0
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        factor = file.require("rope.scaling.factor")
        ramp = _yarn_ramp(file, size, base, rounded=rounded_ramp)
        frequencies = frequencies * (1 - ramp) + frequencies / factor * ramp
        magnitude = _yarn_magnitude(file, factor)
    elif scaling != "none":
        raise ModelError(f"{file.architecture}.rope.scaling.type is {scaling!r}; only linear and yarn are supported")
    magnitude *= file.get("rope.scaling.attn_factor", 1.0)
    return Rope(frequencies, halves=halves, magnitude=magnitude)


def read_local_rope(file: GGUFFile, head_size: int) -> Rope:
    """The RoPE of Gemma's window layers, which has its own base and is never scaled."""
    size = file.get("rope.dimension_count_swa", head_size)
    base = file.get("rope.freq_base_swa", 10000.0)
    return Rope(_frequencies(size, base), halves=True)


def refuse_local_base(file: GGUFFile) -> None:
    """For a model that has one RoPE. Raises ModelError if the file gives its window layers another base."""
    if file.get("rope.freq_base_swa") not in (None, file.get("rope.freq_base")):
        raise ModelError(
            f"{file.paths[0]} sets {file.architecture}.rope.freq_base_swa, which is not supported; use another model"
        )


def read_original_context(file: GGUFFile) -> int:
    """The context that the model had before its RoPE was scaled."""
    context = int(file.require("rope.scaling.original_context_length"))
    if context < 1:
        raise ModelError(
            f"{file.paths[0]} has a rope.scaling.original_context_length of {context}; convert the model again"
        )
    return context


def _frequencies(size: int, base: float) -> Tensor:
    """In float32, as in training. The powers are taken in doubles, as torch's own differ between processors."""
    exponents = torch.arange(0, size, 2).float() / size
    return 1 / torch.tensor([base**exponent for exponent in exponents.tolist()])


def _yarn_magnitude(file: GGUFFile, factor: float) -> float:
    """YaRN's own. Raises ModelError if the file names another, since it does not say how that is meant.

    The converter writes both `attention_factor`, which replaces YaRN's own, and `attn_factor`, which multiplies it,
    under one key. `yarn_log_multiplier` is transformers' `mscale_all_dim`: at 1, it cancels YaRN's magnitude.
    """
    growth = 0.1 * math.log(max(factor, 1))
    multiplier: float = file.get("rope.scaling.yarn_log_multiplier", 0.0)
    magnitude = (1 + growth) / (1 + growth * multiplier)
    named = file.get("rope.scaling.yarn_attn_factor", magnitude)
    if not math.isclose(named, magnitude, rel_tol=1e-4):
        raise ModelError(
            f"{file.paths[0]} sets {file.architecture}.rope.scaling.yarn_attn_factor to {named:.4g}, and does not say "
            f"whether that replaces or multiplies YaRN's own {magnitude:.4g}; to run it as llama.cpp does, which "
            "ignores the key, remove it with gguf-new-metadata --remove-metadata"
        )
    return magnitude


def _yarn_ramp(file: GGUFFile, size: int, base: float, *, rounded: bool) -> Tensor:
    """How far YaRN slows each pair: 0 if it rotates many times within the trained context, and 1 if not once."""
    context = read_original_context(file)

    def pair_that_rotates(times: float) -> float:
        return size * math.log(context / (times * 2 * math.pi)) / (2 * math.log(base))

    low = max(0, pair_that_rotates(file.get("rope.scaling.yarn_beta_fast", 32.0)))
    high = min(size - 1, pair_that_rotates(file.get("rope.scaling.yarn_beta_slow", 1.0)))
    if rounded:
        low, high = math.floor(low), math.ceil(high)
    return ((torch.arange(size // 2) - low) / max(high - low, 0.001)).clamp(0, 1)
