"""Reads a batch's stored input file, and makes sure that the lines that run are those that were validated."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import IO, TYPE_CHECKING

import xxhash

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_BYTES = 1 << 20
CHECKSUM_BYTES = 8


class InputDamaged(Exception):
    """The stored file is not what it was. It is no OSError, since reading it again will not help."""


class ChecksummedFile(io.RawIOBase):
    """Reads a file by whole blocks. Raises InputDamaged at one that lacks its `expected` checksum.

    Each read of a block stands inside `reading`. The file stays the caller's to close.
    """

    def __init__(
        self,
        file: IO[bytes],
        expected: bytes | None = None,
        reading: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._reading = reading
        self._file = file
        self._expected = expected
        self._checksums: dict[int, bytes] = {}
        self._position = 0
        self._block_index = -1
        self._block = memoryview(b"")

    def checksums(self) -> bytes:
        """Return the checksums of the blocks in order, once the file has been read to its end."""
        return b"".join(checksum for _, checksum in sorted(self._checksums.items()))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("cannot seek from the end")
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        index, start = divmod(self._position, BLOCK_BYTES)
        if index != self._block_index:
            self._load(index)
        target = memoryview(buffer)
        part = self._block[start : start + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)

    def _load(self, index: int) -> None:
        with self._reading():
            self._file.seek(index * BLOCK_BYTES)
            block = self._file.read(BLOCK_BYTES)
        checksum = xxhash.xxh3_64_digest(block)
        start = index * CHECKSUM_BYTES
        if self._expected is not None and checksum != self._expected[start : start + CHECKSUM_BYTES]:
            raise InputDamaged
        self._checksums[index] = checksum
        self._block_index = index
        self._block = memoryview(block)
