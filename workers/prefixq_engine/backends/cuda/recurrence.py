"""The convolution, the gated delta rule and the selective scan of one step, on state that stays in its pool."""

import torch
from torch import Tensor

from prefixq_engine.backends.cuda import chains, convolution, delta_rule, selective_scan
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.tiles import cover, padded, rows_of
from prefixq_engine.backends.staging import Staging
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.state.pools import RecurrentPool

LIGHT_PROGRAMS = 8
"""For each processor, of a kernel that mostly waits for memory."""
HEAVY_PROGRAMS = 2
"""For each processor, of a kernel whose matmuls take most of the registers."""
CHAIN_CHANNELS = 64
SINGLE_CHANNELS = 512
"""The channels that one program convolves, for a chain and for a single."""
COLUMNS = 32
"""The columns of a head's state that one program advances."""


class GpuRecurrence:
    """A `RecurrentStep`. Its staging and its launches depend on `staging.rows` alone, so one graph serves any stages.

    The kernels read from the table how much work there is, and each program of a fixed grid takes its share in turn.
    Rows that belong to no stage are not read, and their results are not written.
    """

    def __init__(self, gpu: Gpu, stages: list[RecurrentStage], staging: Staging) -> None:
        self._gpu = gpu
        self._padded_rows = staging.rows
        table = chains.plan_table(stages, delta_rule.CHUNK.value)
        self._table = staging(table, chains.most_lines(staging.rows), padding=None)

    def convolve(self, pool: RecurrentPool, x: Tensor, taps: Tensor) -> Tensor:
        x = rows_of(x)
        channels = x.shape[1]
        out = x.new_empty(x.shape)
        self._gpu.launch(
            convolution.convolve,
            self._grid(LIGHT_PROGRAMS, cover(channels, CHAIN_CHANNELS)),
            *(self._table, x, x.stride(0), taps, pool.tails, out),
            CHANNELS=channels,
            TAPS=len(taps),
            TAIL=padded(len(taps) - 1, 1),
            CHAIN_CHANNELS=CHAIN_CHANNELS,
            SINGLE_CHANNELS=SINGLE_CHANNELS,
        )
        return out

    def delta_rule(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        queries, keys, values = map(rows_of, (queries, keys, values))
        _, heads, key_size, value_size = pool.matrices.shape
        slices = heads * cover(value_size, COLUMNS)  # Of one state.
        out = values.new_empty(values.shape)
        inputs = (self._table, queries, queries.stride(0), keys, keys.stride(0), decay.contiguous())
        strength = strength.contiguous()
        values_and_results = (values, values.stride(0), pool.matrices, out)
        sizes = {"HEADS": heads, "KEY": key_size, "PADDED": padded(key_size)}

        self._gpu.launch(
            delta_rule.advance_singles,
            self._grid(LIGHT_PROGRAMS, slices),
            *(*inputs, strength, *values_and_results),
            **sizes,
            VALUE=value_size,
            COLUMNS=COLUMNS,
        )
        if self._padded_rows == 1:  # A chain has two rows or more.
            return out

        precision = "ieee" if values.dtype == torch.float32 else "tf32"
        solved = values.new_empty(len(values), heads, 2, delta_rule.CHUNK.value, dtype=torch.float32)
        self._gpu.launch(
            delta_rule.solve_chunks,
            self._grid(2 * HEAVY_PROGRAMS, heads),
            *(*inputs, strength, solved),
            **sizes,
            PRECISION=precision,
            num_stages=1,
        )
        self._gpu.launch(
            delta_rule.advance_chains,
            self._grid(HEAVY_PROGRAMS, slices),
            *(*inputs, solved, *values_and_results),
            **sizes,
            VALUE=value_size,
            COLUMNS=COLUMNS,
            PRECISION=precision,
            num_stages=1,
        )
        return out

    def selective_scan(
        self, pool: RecurrentPool, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        queries, keys, values = map(rows_of, (queries, keys, values))
        _, heads, key_size, value_size = pool.matrices.shape
        slices = heads * cover(value_size, COLUMNS)  # Of one state.
        out = values.new_empty(values.shape)
        arguments = (
            *(self._table, queries, queries.stride(0), keys, keys.stride(0), values, values.stride(0)),
            *(decay.contiguous(), strength.contiguous(), pool.matrices, out),
        )
        sizes = {
            "HEADS": heads,
            "SHARING": heads // keys.shape[1],
            "KEY": key_size,
            "PADDED": padded(key_size),
            "VALUE": value_size,
            "COLUMNS": COLUMNS,
        }
        self._gpu.launch(selective_scan.scan_singles, self._grid(LIGHT_PROGRAMS, slices), *arguments, **sizes)
        if self._padded_rows != 1:  # A chain has two rows or more.
            self._gpu.launch(
                selective_scan.scan_chains,
                self._grid(HEAVY_PROGRAMS, slices),
                *arguments,
                **sizes,
                PRECISION="ieee" if values.dtype == torch.float32 else "tf32",
                num_stages=1,
            )
        return out

    def _grid(self, programs_a_processor: int, most_items_a_row: int) -> tuple[int]:
        programs = programs_a_processor * self._gpu.processors
        if self._padded_rows:
            programs = min(programs, self._padded_rows * most_items_a_row)
        return (programs,)
