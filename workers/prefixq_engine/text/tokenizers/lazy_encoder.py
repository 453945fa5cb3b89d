"""A tokenizer of the tokenizers library that is built when it is first needed."""

import threading
from collections.abc import Callable

from tokenizers import Tokenizer


class LazyEncoder:
    """Indexing a vocabulary's merges is slow, and most workers only ever spell tokens. Any thread may encode."""

    def __init__(self, build: Callable[[], Tokenizer]) -> None:
        self._build: Callable[[], Tokenizer] | None = build
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        with self._lock:
            if self._build is not None:
                self._tokenizer = self._build()
                self._build = None  # That frees the vocabulary and the merges, of which the library has copies.
        # Unlike the library's `encode`, this releases the GIL and skips the offsets.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids
