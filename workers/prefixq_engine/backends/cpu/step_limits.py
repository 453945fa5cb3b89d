"""How large the CPU's steps are, unless the settings say."""

from prefixq_engine.settings import StepLimits
from prefixq_engine.weights.gguf_file import GGUFFile

ROWS_PER_EXPERT = 32
"""With so many rows, reading and unpacking an expert's weights takes little time beside multiplying them."""
MOST_PREFILL_TOKENS = 896
"""With its answers, a step then has fewer than 1,024 rows. The activations of a larger one pass the 32 MiB up to which
the C library reuses memory, and their fresh pages cost more than the experts gain."""
SHARE_OF_SPARE_MEMORY = 1 / 8


def step_limits(file: GGUFFile, spare_bytes: int) -> StepLimits:
    """The usual limits, but with more prompt tokens for a model whose experts would each get few rows.

    `spare_bytes` is the memory that is not taken already. A step grows only as far as a small share of it allows.
    """
    usual = StepLimits()
    count = file.get("expert_count")
    used = file.get("expert_used_count")
    if not (count and used):
        return usual
    wanted = ROWS_PER_EXPERT * count // used
    fitting = int(spare_bytes * SHARE_OF_SPARE_MEMORY) // _row_bytes(file.require("embedding_length"), used)
    return StepLimits(prefill_tokens=max(usual.prefill_tokens, min(wanted, fitting, MOST_PREFILL_TOKENS)))


def _row_bytes(width: int, used: int) -> int:
    """A generous guess at a row's activations: two widths of floats for each of its experts, and 32 for the rest."""
    return 4 * width * (2 * used + 32)
