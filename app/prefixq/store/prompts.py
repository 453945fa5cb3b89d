"""Tokenised prompts at rest, as little-endian 32-bit ids. What a batch's lines share is stored once."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from sqlalchemy import Connection, insert, select

from prefixq.store.columns import Record
from prefixq.store.schema import token_chunks

DTYPE = "<i4"
TOKEN_BYTES = 4
CHUNK_BYTES = 128 * TOKEN_BYTES
DIGEST_BYTES = 16
LINK_BYTES = 32 * 4
HASH_BYTES = 2
MAX_KEY_BYTES = 2048
QUERY_KEYS = 500


@dataclass(frozen=True)
class StoredPrompt:
    sort_key: bytes
    chunks: dict[bytes, bytes]
    """By digest."""
    contents: bytes
    """The digest of the list of its chunks' digests. That list is stored like a chunk, and so shared too."""
    tail: bytes


def pack(tokens: bytes, salt: str | None, *, in_batch: bool) -> StoredPrompt:
    """Chunks belong to a batch and go with it, so a job that came alone keeps its whole prompt as its tail."""
    cut = len(tokens) // CHUNK_BYTES * CHUNK_BYTES if in_batch else 0
    chunks = list(pieces(tokens[:cut], CHUNK_BYTES))
    digests = list(map(_digest, chunks))
    listed = b"".join(digests)
    contents = _digest(listed) if listed else b""
    stored = dict(zip(digests, chunks, strict=True)) | ({contents: listed} if listed else {})
    return StoredPrompt(sort_key(tokens, salt), stored, contents, tokens[cut:])


def sort_key(tokens: bytes, salt: str | None) -> bytes:
    """Two bytes of a running hash for every 32 tokens: prompts with a common prefix get keys with one.

    A chance match only brings a stranger into a claim. What is shared is decided by the engine, on the tokens.
    """
    if salt is None:
        return b""
    state, key = _digest(salt.encode(errors="surrogatepass")), bytearray()
    for chunk in pieces(tokens[: MAX_KEY_BYTES // HASH_BYTES * LINK_BYTES], CHUNK_BYTES):
        state, hashes = _hash_on(state, chunk)
        key += hashes
    return bytes(key)


@lru_cache(maxsize=4096)
def _hash_on(state: bytes, chunk: bytes) -> tuple[bytes, bytes]:
    """Remembered, since most chunks of a batch follow the same ones as in the line before."""
    hashes = b""
    for link in pieces(chunk[: len(chunk) // LINK_BYTES * LINK_BYTES], LINK_BYTES):
        state = hashlib.sha256(state + link).digest()
        hashes += state[:HASH_BYTES]
    return state, hashes


def save_chunks(connection: Connection, batch_pk: int, prompts: Iterable[StoredPrompt]) -> None:
    """The caller holds the batch's row, so nobody else adds its chunks meanwhile."""
    chunks = {digest: tokens for prompt in prompts for digest, tokens in prompt.chunks.items()}
    known = _read_chunks(connection, batch_pk, list(chunks))
    if rows := [{"batch_pk": batch_pk, "digest": key, "tokens": chunks[key]} for key in chunks.keys() - known]:
        connection.execute(insert(token_chunks).returning(token_chunks.c.batch_pk), rows)  # In a few statements.


def unpack(connection: Connection, jobs: Sequence[Record]) -> list[bytes]:
    """The tokens of rows that have `batch_pk`, `chunks` and `tail`."""
    heads = {b"": b""}
    for batch_pk in {job.batch_pk for job in jobs} - {None}:
        lists = _read_chunks(connection, batch_pk, list({job.chunks for job in jobs if job.batch_pk == batch_pk}))
        digests = {key: list(pieces(listed, DIGEST_BYTES)) for key, listed in lists.items()}
        chunks = _read_chunks(connection, batch_pk, list({digest for each in digests.values() for digest in each}))
        heads |= {key: b"".join(map(chunks.__getitem__, each)) for key, each in digests.items()}
    return [heads[job.chunks] + job.tail for job in jobs]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def _read_chunks(connection: Connection, batch_pk: int, digests: list[bytes]) -> dict[bytes, bytes]:
    query = select(token_chunks.c.digest, token_chunks.c.tokens).where(token_chunks.c.batch_pk == batch_pk)
    return {
        row.digest: row.tokens
        for start in range(0, len(digests), QUERY_KEYS)
        for row in connection.execute(query.where(token_chunks.c.digest.in_(digests[start : start + QUERY_KEYS])))
    }


def pieces(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))
