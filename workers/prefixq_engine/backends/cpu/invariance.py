"""Checks that a build of the kernels is repeatable: by itself, and against the builds of other compilers."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from torch import Tensor

from prefixq_engine.backends import composed
from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.backends.cpu.library import Library, ffi, pointer
from prefixq_engine.backends.operations import Function, SigmoidScores
from prefixq_engine.backends.reference.checks import Disagreement
from prefixq_engine.backends.reference.experts import expert_networks
from prefixq_engine.backends.step import Step
from prefixq_engine.request import Sampling
from prefixq_engine.sampling.sampler import Sampler
from prefixq_engine.scheduling.dry_run import DryRun
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateKind, StateSpace, total_needs
from prefixq_engine.state.pools import ModelState
from prefixq_engine.weights.gguf_file import StoredTensor
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, KEPT_TYPES, Matrix

DIGESTS = {
    "avx512_vnni": "8e9e5121",
    "avx_vnni": "8e9e5121",
    "avx512": "2d38f32e",
    "avx2": "2d38f32e",
    "portable_x86_64": "03085e88",
    "neon_dotprod": "b4d50455",
    "portable_aarch64": "8dc0834d",
}
"""What `kernel_digest` gives for this version of the kernels. Change them only together with that version."""
CODEBOOK_DIGESTS = {
    "avx512_vnni": "9c6658bd",
    "avx_vnni": "9c6658bd",
    "avx512": "9e03e48b",
    "avx2": "9e03e48b",
    "portable_x86_64": "4c0444fe",
    "neon_dotprod": "9c6658bd",
    "portable_aarch64": "b5eb212b",
}
"""The same for `codebook_digest`."""

ROWS = 9
WIDTH = 256
PROMPTS = [[1] * 130 + [token] * length for token, length in ((2, 1), (3, 2), (4, 19))]
LAYERS: tuple[StateKind, ...] = (KeyValues(6, 2, 20), KeyValues(2, 1, 32, window=100), Recurrent(70, 4, 2, 24, 70))
SCAN = StateSpace(8, 4, 4, 24, 37, groups=2)
"""Its results are compared but not hashed: it has no arithmetic that the delta rule lacks."""


def kernel_digest(library: Library) -> str:
    """A hash of all kernels' results for fixed inputs.

    Raises Disagreement if a row's result changes with its neighbours, the steps' size or the threads.
    """
    backend = CpuBackend(library, "checked")
    digest = hashlib.sha256()

    def compare(name: str, together: Tensor, apart: Tensor) -> None:
        if not torch.equal(together, apart):
            raise Disagreement(f"its {name} depends on how the work is divided")
        digest.update(together.numpy().tobytes())

    threads = library.threads
    try:
        x = _numbers(ROWS, WIDTH) * 4
        for name, operation in _row_operations(backend, library):
            compare(name, operation(x), torch.cat([operation(row) for row in torch.split(x, 1)]))
        for kind in LAYERS:
            library.threads = 1
            alone = _through_layer(backend, kind, step_tokens=512, shared=False)
            library.threads = threads
            in_pieces = _through_layer(backend, kind, step_tokens=65, shared=True)
            compare("attention" if isinstance(kind, KeyValues) else "recurrence", alone, in_pieces)
        alone = _through_layer(backend, SCAN, step_tokens=512, shared=False)
        if not torch.equal(alone, _through_layer(backend, SCAN, step_tokens=65, shared=True)):
            raise Disagreement("its selective scan depends on how the work is divided")
        _compare_experts(backend, x)
    finally:
        library.threads = threads
    return digest.hexdigest()[:8]


def codebook_digest(library: Library) -> str:
    """A hash of products with the types that have a codebook, on which only the numerics of their files depend.

    Raises Disagreement if a row's result changes with its neighbours.
    """
    backend = CpuBackend(library, "checked")
    digest = hashlib.sha256()
    x = _numbers(ROWS, WIDTH) * 4
    for kind in sorted(CODEBOOK_TYPES):
        linear = backend.linear(_matrix(kind), _numbers(21))
        together = linear(x)
        apart = torch.cat([linear(row) for row in torch.split(x, 1)])
        if not torch.equal(together, apart):
            raise Disagreement(f"its {kind.name} product depends on how the work is divided")
        digest.update(together.numpy().tobytes())
    return digest.hexdigest()[:8]


def _row_operations(backend: CpuBackend, library: Library) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """Each takes [rows, WIDTH]. Most use an odd part of it, so that rows end in the middle of a vector."""

    def rotated(x: Tensor) -> Tensor:
        heads = x[:, :60].clone().view(-1, 3, 20)
        backend.rotate_(heads, backend.cos_sin(x[:, :7] * 5000))
        return heads

    def activated(x: Tensor) -> Tensor:
        return torch.cat([backend.activate(x[:, :37] * 3, function) for function in get_args(Function)], 1)

    def mixed(x: Tensor) -> Tensor:
        """Of six experts that need no weights."""
        experts, shares = backend.routing(6, 3, None)(x[:, :6])
        results = torch.stack([x, -x, x.abs()] * 2, 1)  # [rows, experts, WIDTH]
        places = experts + 6 * torch.arange(len(x))[:, None]
        mix = ffi.new("Mix *", {"rows": len(x), "used": 3, "shares": pointer(shares)})
        out = torch.empty(x.shape)
        library.kernels.mix_experts(mix, pointer(results), pointer(places), WIDTH, pointer(out), library.threads)
        return out

    def sampled(x: Tensor) -> Tensor:
        """It also shows a NumPy whose seeded numbers are others."""
        sampling = Sampling(temperature=2.0, top_k=150, top_p=0.9, seed=0)
        samplers = [Sampler(sampling) for _ in x]
        draws = [[sampler.draw(backend, row) for _ in range(2)] for sampler, row in zip(samplers, x, strict=True)]
        return torch.tensor(draws)

    for kind in sorted(KEPT_TYPES - CODEBOOK_TYPES):
        yield f"{kind.name} product", backend.linear(_matrix(kind), _numbers(21))
    gate = backend.linear(_matrix(Type.Q8_0))
    up = backend.linear(_matrix(Type.Q4_0))
    yield "gated product", lambda x: gate.gating(x, "gelu", up)
    yield "product with a last step", lambda x: up.plus(x, gate.times(x, x[:, :21]))
    yield "embedding", lambda x: gate.rows(x[:, 0].abs() * 5)
    yield "sampling", sampled
    yield "RMS norm", backend.rms_norm(_numbers(WIDTH), 0.1)
    yield "layer norm", backend.layer_norm(_numbers(WIDTH), 0.1)
    yield "RoPE", rotated
    yield "activation", activated
    yield "mix of experts", mixed
    yield "sum", lambda x: backend.sum_rows(x[:, :201])
    yield "log-softmax", lambda x: backend.log_softmax(x[:, :201])


def _compare_experts(backend: CpuBackend, x: Tensor) -> None:
    """Raises Disagreement unless routing and experts give the bits of the hashed kernels that they stand for."""
    count = 3
    scores = x[:, :count]
    scales = _numbers(count)
    rule = SigmoidScores(scales / 4, 0.1)
    results = backend.sigmoid_routing(2, scales, rule)(scores)
    expected = composed.route_by_sigmoid(backend, 2, scales, rule, scores)
    if not all(map(torch.equal, results, expected)):
        raise Disagreement("its routing differs from the kernels that it is made of")

    def unstacked(kind: Type, outputs: int, inputs: int) -> list[Matrix]:
        stacked = _matrix(kind, count * outputs, inputs)
        return [stacked[expert * outputs : (expert + 1) * outputs] for expert in range(count)]

    gates = unstacked(Type.Q8_0, 32, WIDTH)
    ups = unstacked(Type.Q4_0, 32, WIDTH)
    downs = unstacked(Type.Q4_0, 21, 32)
    x = x / 1024  # So that the clamps leave some numbers as they are.
    best = scores.argmax(1).tolist()
    for activation in ("silu", "clamped_swiglu"):
        mixture = backend.routed(backend.routing(count, 1, None), backend.experts(gates, ups, downs, activation))
        networks = expert_networks(backend, zip(gates, ups, downs, strict=True), activation, None)
        apart = [networks[expert](row) for expert, row in zip(best, torch.split(x, 1), strict=True)]
        if not torch.equal(mixture(x, scores), torch.cat(apart)):
            raise Disagreement("its experts differ from the kernels that they are made of")


def _through_layer(backend: CpuBackend, kind: StateKind, step_tokens: int, shared: bool) -> Tensor:
    """The results of one layer for the distinct rows of `PROMPTS`. A row's inputs come from its token and position."""
    run = DryRun(total_needs([kind]), PROMPTS, step_tokens=step_tokens, shared=shared)
    state = ModelState({0: kind}, run.sizes, backend.memory)
    inputs = _numbers(200, WIDTH)
    results: dict[tuple[int, int], Tensor] = {}
    for pieces in run:
        step = Step(backend, state, pieces)
        x = inputs[step.positions + 10 * step.tokens]
        out = _attend(step, kind, x) if isinstance(kind, KeyValues) else _recur(step, kind, x)
        rows = zip(step.tokens.tolist(), step.positions.tolist(), strict=True)
        results.update(zip(rows, out, strict=True))
    return torch.stack([results[row] for row in sorted(results)])


def _attend(step: Step, kind: KeyValues, x: Tensor) -> Tensor:
    """With usual scores, and with scores that lie hundreds of powers of two apart."""
    counts = [kind.heads, kind.kv_heads, kind.kv_heads]
    heads = x[:, : sum(counts) * kind.head_size].view(len(x), -1, kind.head_size)
    queries, keys, values = torch.split(heads, counts, 1)
    step.store_kv(0, keys, values)
    return torch.cat([step.attend(0, queries, scale) for scale in (1, 40)], 1)


def _scan(step: Step, kind: StateSpace, x: Tensor) -> Tensor:
    queries, keys = x[:, : 2 * kind.groups * kind.key_size].view(len(x), 2, kind.groups, -1).unbind(1)
    values = x[:, -kind.heads * kind.value_size :].view(len(x), kind.heads, -1)
    return step.selective_scan(0, queries, keys, values, -values[..., 0].abs(), values[..., 1].abs())


def _recur(step: Step, kind: Recurrent, x: Tensor) -> Tensor:
    if isinstance(kind, StateSpace):
        return _scan(step, kind, x)
    convolved = step.convolve(0, x[:, : kind.channels], _numbers(kind.taps, kind.channels))
    sizes = [kind.key_size, kind.key_size, kind.value_size, 1, 1]
    heads = x[:, : kind.heads * sum(sizes)].view(len(x), kind.heads, -1)
    queries, keys, values, decay, strength = torch.split(heads, sizes, 2)
    read = step.delta_rule(0, queries, keys / 4, values, -decay[..., 0].abs(), strength[..., 0].abs())
    return torch.cat([convolved, read.flatten(1)], 1)


def _random_bytes(count: int) -> NDArray[np.uint8]:
    """The same under every version of every library."""
    return np.frombuffer(hashlib.shake_128(b"prefixq").digest(count), np.uint8)


def _numbers(*shape: int) -> Tensor:
    """From -1 to 1."""
    integers = _random_bytes(4 * int(np.prod(shape))).view("<i4")
    return torch.from_numpy(integers.astype(np.float32).reshape(shape) / 2**31)


@dataclass(frozen=True)
class _RandomTensor(StoredTensor):
    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        finite = _random_bytes(self.size) & np.uint8(0xBF)  # So no float in it has its exponent's highest bit set.
        return finite.reshape(self.shape[0], -1)[start:stop]


def _matrix(kind: Type, outputs: int = 21, inputs: int = WIDTH) -> Matrix:
    return Matrix.of(_RandomTensor("random", Path(), 0, kind, (outputs, inputs)))
