"""How the processes that read users' requests use the C library's allocator."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
LARGE_BLOCK_BYTES = 1 << 20


def return_large_blocks() -> None:
    """Has each large block go back to the system when it is freed. It is not for workers, whose steps reuse theirs.

    By default glibc keeps freed blocks of up to 32 MiB, apart for each thread, so the peaks of all threads add up.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGE_BLOCK_BYTES)
