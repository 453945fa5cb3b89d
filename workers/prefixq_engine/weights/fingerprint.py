"""A model's identity: a hash of its files' contents, whatever they are called."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

SPAN = 32 << 20


def fingerprint(paths: Sequence[Path], cache: Path) -> str:
    """SHA-256 over the SHA-256 of each 32 MiB span, so that spans hash in parallel. Remembered under `cache`."""
    stats = [path.stat() for path in paths]
    identity = [(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    memo = cache / "fingerprints" / hashlib.sha256(repr(identity).encode()).hexdigest()
    with suppress(OSError):
        remembered = memo.read_text()
        if len(remembered) == 64:  # A shorter one was not written to its end.
            return remembered
    spans = []
    for path, stat in zip(paths, stats, strict=True):
        spans += [(path, start) for start in range(0, stat.st_size, SPAN)]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        digest = hashlib.sha256(b"".join(pool.map(_hash_span, spans))).hexdigest()
    with suppress(OSError):  # A read-only cache only costs time.
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(digest)
    return digest


def _hash_span(span: tuple[Path, int]) -> bytes:
    path, start = span
    with path.open("rb") as file:
        file.seek(start)
        return hashlib.sha256(file.read(SPAN)).digest()
