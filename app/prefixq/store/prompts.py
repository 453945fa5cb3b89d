"""Tokenised prompts at rest, as little-endian 32-bit ids. What a batch's lines share is stored once."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, insert, select

from prefixq.store.columns import Record
from prefixq.store.tables import token_chunks

CHUNK_BYTES = 128 * 4
DIGEST_BYTES = 16
LINK_BYTES = 32 * 4
HASH_BYTES = 2
MAX_KEY_BYTES = 2048
QUERY_KEYS = 500


@dataclass(frozen=True)
class StoredPrompt:
    sort_key: bytes
    chunks: dict[bytes, bytes]
    digests: bytes
    tail: bytes


def pack(tokens: bytes, salt: str | None, *, in_batch: bool) -> StoredPrompt:
    """Chunks belong to a batch and go with it, so a job that came alone keeps its whole prompt as its tail."""
    cut = len(tokens) // CHUNK_BYTES * CHUNK_BYTES if in_batch else 0
    chunks = list(_pieces(tokens[:cut], CHUNK_BYTES))
    digests = [hashlib.blake2b(chunk, digest_size=DIGEST_BYTES).digest() for chunk in chunks]
    return StoredPrompt(
        sort_key(tokens, salt), dict(zip(digests, chunks, strict=True)), b"".join(digests), tokens[cut:]
    )


def sort_key(tokens: bytes, salt: str | None) -> bytes:
    """Two bytes of a running hash for every 32 tokens: prompts with a common prefix get keys with one.

    A chance match only brings a stranger into a claim. What is shared is decided by the engine, on the tokens.
    """
    if salt is None:
        return b""
    running = hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=HASH_BYTES)
    key = bytearray()
    for link in _pieces(tokens[: MAX_KEY_BYTES // HASH_BYTES * LINK_BYTES], LINK_BYTES):
        if len(link) == LINK_BYTES:
            running.update(link)
            key += running.digest()
    return bytes(key)


def save_chunks(connection: Connection, batch_pk: int, prompts: Iterable[StoredPrompt]) -> None:
    """The caller holds the batch's row, so nobody else adds its chunks meanwhile."""
    chunks = {digest: tokens for prompt in prompts for digest, tokens in prompt.chunks.items()}
    known = _read_chunks(connection, batch_pk, list(chunks))
    if rows := [{"batch_pk": batch_pk, "digest": key, "tokens": chunks[key]} for key in chunks.keys() - known]:
        connection.execute(insert(token_chunks), rows)


def unpack(connection: Connection, jobs: Sequence[Record]) -> list[bytes]:
    """The tokens of rows that have `batch_pk`, `chunks` and `tail`."""
    digests = [list(_pieces(job.chunks, DIGEST_BYTES)) for job in jobs]
    chunks: dict[bytes, bytes] = {}
    for batch_pk in {job.batch_pk for job in jobs} - {None}:
        wanted = {key for job, keys in zip(jobs, digests, strict=True) if job.batch_pk == batch_pk for key in keys}
        chunks |= _read_chunks(connection, batch_pk, list(wanted))
    return [b"".join(chunks[key] for key in keys) + job.tail for job, keys in zip(jobs, digests, strict=True)]


def _read_chunks(connection: Connection, batch_pk: int, digests: list[bytes]) -> dict[bytes, bytes]:
    query = select(token_chunks.c.digest, token_chunks.c.tokens).where(token_chunks.c.batch_pk == batch_pk)
    return {
        row.digest: row.tokens
        for start in range(0, len(digests), QUERY_KEYS)
        for row in connection.execute(query.where(token_chunks.c.digest.in_(digests[start : start + QUERY_KEYS])))
    }


def _pieces(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))
