"""One step's convolution, delta rule and selective scan, by the C kernels."""

import torch
from torch import Tensor

from prefixq_engine.backends.cpu.library import Library, check_memory, dense_rows, ffi, pointer
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.state.pools import RecurrentPool


class CpuRecurrence:
    """A `RecurrentStep`."""

    def __init__(self, library: Library, stages: list[RecurrentStage]) -> None:
        self._library = library
        self._stages = ffi.new("Stage[]", stages)

    def load(self, stages: list[RecurrentStage]) -> None:
        """Takes as many stages of another step. The address that kernels are given stays the same."""
        self._stages[0 : len(self._stages)] = stages

    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor:
        x = dense_rows(x)
        taps = taps.contiguous()
        out = torch.empty(x.shape)
        self._library.kernels.convolve(
            *(self._stages, len(self._stages)),
            *(pointer(x), x.stride(0), x.shape[1]),
            *(pointer(taps), len(taps), pointer(pool.tails)),
            *(pointer(out), self._library.threads),
        )
        return out

    def delta_rule(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        queries, keys, values = map(dense_rows, (queries, keys, values))
        decay = decay.contiguous()
        strength = strength.contiguous()
        _, heads, key_size, value_size = pool.matrices.shape
        out = torch.empty(values.shape)
        status = self._library.kernels.delta_rule(
            *(self._stages, len(self._stages)),
            *(pointer(queries), queries.stride(0)),
            *(pointer(keys), keys.stride(0)),
            *(pointer(values), values.stride(0)),
            *(pointer(decay), pointer(strength)),
            *(heads, key_size, value_size, pointer(pool.matrices)),
            *(pointer(out), self._library.threads),
        )
        check_memory(status)
        return out

    def selective_scan(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        queries, keys, values = map(dense_rows, (queries, keys, values))
        decay = decay.contiguous()
        strength = strength.contiguous()
        _, heads, key_size, value_size = pool.matrices.shape
        out = torch.empty(values.shape)
        self._library.kernels.selective_scan(
            *(self._stages, len(self._stages)),
            *(pointer(queries), queries.stride(0)),
            *(pointer(keys), keys.stride(0)),
            *(pointer(values), values.stride(0)),
            *(pointer(decay), pointer(strength)),
            *(keys.shape[1], heads, key_size, value_size, pointer(pool.matrices)),
            *(pointer(out), self._library.threads),
        )
        return out
