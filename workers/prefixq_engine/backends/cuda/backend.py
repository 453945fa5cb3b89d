"""An NVIDIA GPU: bfloat16 between the kernels and in keys and values, and float32 in recurrent state."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from prefixq_engine.backends.cuda import checks as gpu_checks
from prefixq_engine.backends.cuda import delta_inputs, gating, planes, routing, rows, sampling
from prefixq_engine.backends.cuda.attention import GpuAttention
from prefixq_engine.backends.cuda.experts import GroupedExperts, UngatedExperts
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.graphs import StepGraphs, graph_sizes
from prefixq_engine.backends.cuda.linear import ExpandedLinear, Float32Output, QuantisedLinear, gate_and_up
from prefixq_engine.backends.cuda.memory import GpuMemory
from prefixq_engine.backends.cuda.recurrence import GpuRecurrence
from prefixq_engine.backends.cuda.staging import PinnedStaging
from prefixq_engine.backends.interface import Graphs, Model
from prefixq_engine.backends.operations import (
    Activation,
    AttentionStep,
    DeltaWeights,
    ExpertActivation,
    ExpertBiases,
    FeedForward,
    GatedNorm,
    GateFunction,
    Gating,
    Linear,
    Lookup,
    Norm,
    OutputLayer,
    PrepareDelta,
    RecurrentStep,
    Routing,
    SigmoidScores,
)
from prefixq_engine.backends.reference import checks
from prefixq_engine.backends.reference.attention import PlainAttention, TorchAttentionStep
from prefixq_engine.backends.reference.backend import ReferenceBackend
from prefixq_engine.backends.reference.rows import RMSNorm
from prefixq_engine.backends.staging import Staging
from prefixq_engine.errors import is_out_of_memory
from prefixq_engine.numerics import BFLOAT16, FLOAT32
from prefixq_engine.sampling.sampler import Sampler
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.settings import StepLimits
from prefixq_engine.state.kinds import KeyValues, Recurrent
from prefixq_engine.state.pools import ModelState
from prefixq_engine.weights.blocks import FLOATS
from prefixq_engine.weights.matrix import Matrix

log = logging.getLogger(__name__)
Result = TypeVar("Result")

LARGE_STEPS = StepLimits(prefill_tokens=4096, sequences=256, admissions=64)
"""Starting more at once would take the host longer than the step before takes the GPU. They would also end together."""
SPARE = 0.04
"""Of the GPU's memory, for the graphs, checkpoints on their way and the allocator's fragments."""
NEEDED_BY_GRAPHS = {"attention", "recurrence", "experts", "graphs"}
"""Their twins depend on the step's form, or wait for the GPU."""


class CudaBackend(ReferenceBackend):
    """It inherits the operations that torch does well, and the twins for kernels that fail their checks."""

    asynchronous = True

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        *,
        expands: bool,
        weight_bytes: int = 0,
        limits: StepLimits = LARGE_STEPS,
        fallbacks: dict[str, str] | None = None,
    ) -> None:
        """With `expands`, weights are held in `dtype`, and otherwise quantised. A model's GPUs share `fallbacks`."""
        super().__init__(GpuMemory(gpu, dtype), PinnedStaging(gpu), weight_bytes)
        if fallbacks is not None:
            self.fallbacks = fallbacks
        self.gpu = gpu
        self.gpus: Sequence[Gpu] = [gpu]
        """That of each of the model's shards."""
        self.device = gpu.device
        self.dtype = dtype
        self.limits = limits
        self._expands = expands
        self.numerics = FLOAT32 if dtype == torch.float32 else BFLOAT16
        weights = "expanded" if expands else "quantised"
        self.form = f"in {str(dtype).removeprefix('torch.')} with {weights} weights"
        self.name = f"{gpu.name}, {self.form}"
        self._checks: dict[tuple[str, object], Callable[[], None]] = {}
        """One for each variant of a kernel that the model has asked for."""

    def verify(self, model: Model) -> None:
        self.check_kernels(model)
        if not NEEDED_BY_GRAPHS & self.fallbacks.keys():
            self._try("graphs", partial(gpu_checks.check_graphs, self.gpus, self, model))

    def check_kernels(self, model: Model) -> None:
        """Compares each kernel that the model uses on this GPU with its twin."""
        for kind in dict.fromkeys(model.state_kinds.values()):
            if isinstance(kind, KeyValues):
                self._checks["attention", kind] = partial(checks.check_attention, self, kind)
            else:
                self._checks["recurrence", kind] = partial(checks.check_recurrence, self, kind)
        self._checks["sampling", None] = partial(gpu_checks.check_sampling, self)
        for (kernel, _), check in list(self._checks.items()):
            self._try(kernel, check)
        self._checks.clear()

    def cache_room(self, model: Model, limits: StepLimits) -> tuple[int, int]:
        usual, most = [], []
        working_bytes = gpu_checks.warm_up(self.gpus, self, model, limits)
        for gpu, shard, working in zip(self.gpus, model.shards, working_bytes, strict=True):
            free = gpu.free_bytes() - working  # The graphs keep that much, and a step without one needs it again.
            if share := shard.needs.share_of(model.needs):
                usual.append((free - working - SPARE * gpu.total_bytes) / share)
                most.append(free / share)
        return int(min(usual)), int(min(most))

    def capture_steps(self, model: Model, state: ModelState, limits: StepLimits) -> Graphs | None:
        if NEEDED_BY_GRAPHS & self.fallbacks.keys():
            return None
        try:
            return StepGraphs(self.gpus, model, state, graph_sizes(limits), limits.sequences)
        except Exception as error:
            if is_out_of_memory(error):
                log.warning("there is no memory for CUDA graphs, so steps are slower; lower --cache-memory")
            else:
                self._give_up("graphs", error)
            return None

    def linear(self, matrix: Matrix, bias: Tensor | None = None) -> ExpandedLinear | QuantisedLinear:
        bias = None if bias is None else self.place(bias)
        if self._expands or all(run.type in FLOATS for run in matrix.by_type()):
            return ExpandedLinear(planes.expanded(matrix, self.device, self.dtype).low, bias)
        parts = [planes.quantised(run, self.device) for run in matrix.by_type()]
        linear = QuantisedLinear(self.gpu, self.fallbacks, parts, bias)
        self._checks["products", linear.variant] = partial(gpu_checks.check_product, self, linear)
        return linear

    def embedding(self, matrix: Matrix) -> Lookup:
        if self.dtype == torch.float32:
            return self.linear(matrix).rows
        return self._rows(planes.quantised(matrix, self.device))

    def output_layer(self, matrix: Matrix, bias: Tensor | None = None) -> OutputLayer:
        if self.dtype == torch.float32:
            return self.linear(matrix, bias)
        return self._logits(self._planes(matrix), None if bias is None else bias.to(self.device))

    def tied_embedding(self, matrix: Matrix) -> tuple[Lookup, OutputLayer]:
        if self.dtype == torch.float32:
            linear = self.linear(matrix)
            return linear.rows, linear
        table = self._planes(matrix)
        return self._rows(table), self._logits(table, None)

    def feed_forward(
        self, matrices: Sequence[Matrix], biases: Sequence[Tensor | None], activation: Activation
    ) -> FeedForward:
        gate, up, down = matrices
        *inner_biases, down_bias = biases
        bias = None
        if any(each is not None for each in inner_biases):
            zeros = torch.zeros(gate.outputs, device="cpu")
            bias = torch.cat([zeros if each is None else each for each in inner_biases])
        both = self.linear(Matrix.joined([gate, up]), bias)
        if isinstance(both, QuantisedLinear):
            self._checks["products", (both.variant, "gated")] = partial(gpu_checks.check_gated_product, self, both)
        inner = partial(gate_and_up, both, activation, self.gating(activation, gate.outputs))
        return FeedForward(inner, self.linear(down, down_bias))

    def experts(
        self,
        gates: Sequence[Matrix],
        ups: Sequence[Matrix],
        downs: Sequence[Matrix],
        activation: ExpertActivation,
        biases: ExpertBiases | None = None,
    ) -> GroupedExperts:
        gates_and_ups = [self._planes(run) for run in Matrix.joined([*gates, *ups]).by_type()]
        all_downs = self._planes(Matrix.joined(downs))
        placed = None if biases is None else ExpertBiases(*(part.to(self.device) for part in biases))
        experts = GroupedExperts(self.gpu, self.fallbacks, len(gates), gates_and_ups, all_downs, activation, placed)
        self._checks["experts", experts.variant] = partial(gpu_checks.check_experts, self, experts)
        return experts

    def ungated_experts(self, ups: Sequence[Matrix], downs: Sequence[Matrix]) -> UngatedExperts:
        all_ups = self._planes(Matrix.joined(ups))
        all_downs = self._planes(Matrix.joined(downs))
        experts = UngatedExperts(self.gpu, self.fallbacks, len(ups), all_ups, all_downs)
        self._checks["experts", (experts.variant, "ungated")] = partial(gpu_checks.check_experts, self, experts)
        return experts

    def rms_norm(self, weight: Tensor, epsilon: float) -> Norm:
        self._checks["norm", weight.shape] = partial(checks.check_norm, self, *weight.shape)
        weight = weight.to(self.device).reshape(-1, weight.shape[-1]).contiguous()
        twin = RMSNorm(weight, epsilon)
        kernel = partial(rows.rms_norm, self.gpu, weight, epsilon)
        return self._either("norm", kernel, lambda x: twin(x.float()).to(x.dtype))

    def gated_rms_norm(self, weight: Tensor, epsilon: float, gates: Linear) -> GatedNorm:
        self._checks["norm", (len(weight), "gated")] = partial(checks.check_gated_norm, self, len(weight))
        placed = weight.to(self.device)[None]

        def kernel(heads: Tensor, x: Tensor) -> Tensor:
            return rows.rms_norm(self.gpu, placed, epsilon, heads, gates(x)).flatten(1)

        return self._either("norm", kernel, super().gated_rms_norm(weight, epsilon, gates))

    def gating(self, function: GateFunction, size: int) -> Gating:
        self._checks["gating", size] = partial(checks.check_gating, self, size)
        return self._either("gating", partial(gating.gate, self.gpu, function), super().gating(function, size))

    def routing(self, count: int, used: int, scales: Tensor | None) -> Routing:
        scaled = scales is not None
        self._checks["routing", (count, used, scaled)] = partial(checks.check_routing, self, count, used, scaled=scaled)
        kernel = partial(routing.route, self.gpu, used, None if scales is None else scales.to(self.device))
        return self._either("routing", kernel, super().routing(count, used, scales))

    def sigmoid_routing(self, used: int, scales: Tensor, rule: SigmoidScores) -> Routing:
        variant = (len(scales), used, rule.epsilon)
        self._checks["routing", ("sigmoid", variant)] = partial(checks.check_sigmoid_routing, self, *variant)
        kernel = partial(routing.route, self.gpu, used, scales.to(self.device), rule=rule.to(self.device))
        return self._either("routing", kernel, super().sigmoid_routing(used, scales, rule))

    def delta_preparation(self, weights: DeltaWeights) -> PrepareDelta:
        shape = (weights.key_heads, weights.heads, weights.key_size, weights.value_size)
        self._checks["delta inputs", shape] = partial(checks.check_delta_preparation, self, *shape)
        kernel = partial(delta_inputs.prepare, self.gpu, weights.to(self.device))
        return self._either("delta inputs", kernel, super().delta_preparation(weights))

    def announce_rope(self, heads: int, size: int, pairs: int) -> None:
        self._checks["rotation", (size, pairs)] = partial(checks.check_rotation, self, heads, size, pairs)

    def rotate_(self, heads: Tensor, rotations: Tensor) -> None:
        if "rotation" in self.fallbacks:
            super().rotate_(heads, rotations)
        else:
            rows.rotate_(self.gpu, heads, rotations)

    def attention_step(self, kind: KeyValues, slots: int, layout: Layout, staging: Staging) -> AttentionStep:
        if "attention" in self.fallbacks:
            return TorchAttentionStep(kind, slots, layout, PlainAttention(layout.pieces, kind.window), self.device)
        return GpuAttention(self.gpu, self.dtype, kind, slots, layout, staging)

    def recurrent_step(self, kind: Recurrent, stages: list[RecurrentStage], staging: Staging) -> RecurrentStep:
        if "recurrence" in self.fallbacks:
            return super().recurrent_step(kind, stages, staging)
        return GpuRecurrence(self.gpu, stages, staging)

    def choose(self, logits: Tensor, samplers: Sequence[Sampler]) -> Tensor:
        if "sampling" in self.fallbacks:
            return super().choose(logits.cpu(), samplers).to(self.device)
        return sampling.choose(logits, samplers, self.staging)

    def download(self, tensor: Tensor) -> Tensor:
        return self.gpu.download(tensor)

    def _planes(self, matrix: Matrix) -> planes.Planes:
        """Of a matrix that has one type, in the form in which this backend holds weights."""
        if self._expands:
            return planes.expanded(matrix, self.device, self.dtype)
        return planes.quantised(matrix, self.device)

    def _rows(self, matrix: planes.Planes) -> Lookup:
        table = QuantisedLinear(self.gpu, self.fallbacks, [matrix], None)
        self._checks["embeddings", table.variant] = partial(gpu_checks.check_embedding, self, table)
        return table.rows

    def _logits(self, matrix: planes.Planes, bias: Tensor | None) -> OutputLayer:
        layer = Float32Output(self.gpu, self.fallbacks, matrix, bias)
        self._checks["logits", None] = partial(gpu_checks.check_logits, self, layer)
        return layer

    def _either(self, name: str, kernel: Callable[..., Result], twin: Callable[..., Result]) -> Callable[..., Result]:
        """The kernel, or its twin once the kernel of that name has failed."""
        return lambda *arguments: twin(*arguments) if name in self.fallbacks else kernel(*arguments)

    @torch.inference_mode()
    def _try(self, kernel: str, check: Callable[[], None]) -> None:
        try:
            if kernel not in self.fallbacks:
                check()
        except Exception as error:  # Triton fails in the ways of its compiler, its assembler and the driver.
            if is_out_of_memory(error):
                raise
            self._give_up(kernel, error)

    def _give_up(self, kernel: str, error: Exception) -> None:
        message = str(error).strip() or repr(error)
        reason = message.splitlines()[-1][:300]
        self.note_fallback(kernel, reason)
        log.warning("the GPU's %s failed the check (%s), so slower, plain torch is used instead", kernel, reason)
