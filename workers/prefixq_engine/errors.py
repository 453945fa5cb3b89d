"""Errors whose message is meant for the user: one line, with the cause and the fix."""

import re

USE_A_DECODER = "for embeddings, use a decoder with last-token or mean pooling, such as Qwen3-Embedding"


class ModelError(Exception):
    """The model cannot be found, read or run."""


class PromptError(Exception):
    """One prompt cannot be run. Others are not affected."""

    def __init__(self, message: str, code: str = "invalid_prompt") -> None:
        super().__init__(message)
        self.code = code


OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|ALLOC_FAILED|OUT_OF_MEMORY|MemoryAllocation")


def is_out_of_memory(error: BaseException) -> bool:
    """torch on a CPU, oneDNN, cuBLAS, the driver and Triton each say so with a RuntimeError in their own words."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY.search(str(error)))
    )
