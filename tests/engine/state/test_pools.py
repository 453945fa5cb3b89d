"""What the pools on the host take of its memory."""

import mmap
import sys
from pathlib import Path

import pytest
import torch

from prefixq_engine.state.kinds import KeyValues
from prefixq_engine.state.memory import HUGE_PAGE, Memory
from prefixq_engine.state.pools import KeyValuePool

KIND = KeyValues(8, 8, 64)
SLOT_BYTES = 2 * KIND.head_size
"""Of one head's keys, or of its values."""


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("slots", [2000, HUGE_PAGE // SLOT_BYTES + 2000])
def test_a_pool_takes_at_most_twice_the_memory_that_has_been_written(slots):
    pool = KeyValuePool(KIND, 100_000, Memory(torch.float16))
    before = resident_bytes()
    pool.keys.numpy()[:, :slots] = 1
    pool.values.numpy()[:, :slots] = 2
    written = 2 * KIND.kv_heads * slots * SLOT_BYTES
    assert resident_bytes() - before <= 2 * written


def test_a_pool_that_the_system_refuses_is_a_memory_error():
    with pytest.raises(MemoryError, match="bytes for the cache"):
        KeyValuePool(KIND, 2**50, Memory(torch.float16))
