"""How a kernel reads the table of `chains.py`."""

import triton
import triton.language as tl

from prefixq_engine.backends.cuda import chains

LINE = tl.constexpr(chains.LINE)


@triton.jit
def count_singles(table: tl.tensor) -> tl.tensor:
    return tl.load(table).to(tl.int32)


@triton.jit
def count_chains(table: tl.tensor) -> tl.tensor:
    return tl.load(table + 1).to(tl.int32)


@triton.jit
def count_chunks(table: tl.tensor) -> tl.tensor:
    return tl.load(table + 2).to(tl.int32)


@triton.jit
def read_stage(table: tl.tensor, line: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its first row, rows, source slot and target slot."""
    at = table + LINE * line
    return tl.load(at), tl.load(at + 1).to(tl.int32), tl.load(at + 2), tl.load(at + 3)


@triton.jit
def read_single(table: tl.tensor, single: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its row, source slot and target slot."""
    row, _, source, target = read_stage(table, 1 + single)
    return row, source, target


@triton.jit
def read_chain(table: tl.tensor, chain: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The line of its first stage, and the line after its last."""
    at = table + LINE * (1 + count_singles(table) + chain)
    return tl.load(at).to(tl.int32), tl.load(at + 1).to(tl.int32)


@triton.jit
def read_chunk(table: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its first row, and the rows that its stage has from there on."""
    at = table + LINE * (tl.load(table + 3) + chunk)
    return tl.load(at), tl.load(at + 1)
