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
HASHED_BYTES = 32 * TOKEN_BYTES
"""A sort key has one hash for each run of so many bytes."""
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
    """The tokens behind the last whole chunk."""


def pack(tokens: bytes, salt: str | None, *, in_batch: bool) -> StoredPrompt:
    """Split a prompt into chunks and a tail. Chunks belong to a batch, so a single job is all tail."""
    cut = len(tokens) // CHUNK_BYTES * CHUNK_BYTES if in_batch else 0
    chunks = list(pieces(tokens[:cut], CHUNK_BYTES))
    digests = list(map(_digest, chunks))
    stored = dict(zip(digests, chunks, strict=True))
    contents = b""
    if digests:
        digest_list = b"".join(digests)
        contents = _digest(digest_list)
        stored[contents] = digest_list
    return StoredPrompt(sort_key=sort_key(tokens, salt), chunks=stored, contents=contents, tail=tokens[cut:])


def sort_key(tokens: bytes, salt: str | None) -> bytes:
    """Two bytes of a running hash for every 32 tokens: prompts with a common prefix get keys with one.

    A chance match only brings an unrelated job into a claim. What is shared is decided by the engine, on the tokens.
    """
    if salt is None:
        return b""
    state = _digest(salt.encode(errors="surrogatepass"))
    key = bytearray()
    for chunk in pieces(tokens[: MAX_KEY_BYTES // HASH_BYTES * HASHED_BYTES], CHUNK_BYTES):
        state, hashes = _continue_hash(state, chunk)
        key += hashes
    return bytes(key)


@lru_cache(maxsize=4096)
def _continue_hash(state: bytes, chunk: bytes) -> tuple[bytes, bytes]:
    """Continue the running hash over a chunk. Returns its new state, and the chunk's part of the sort key.

    It is cached, since most chunks of a batch follow the same ones as in the line before.
    """
    hashes = b""
    for run in pieces(chunk[: len(chunk) // HASHED_BYTES * HASHED_BYTES], HASHED_BYTES):
        state = hashlib.sha256(state + run).digest()
        hashes += state[:HASH_BYTES]
    return state, hashes


def save_chunks(connection: Connection, batch_pk: int, prompts: Iterable[StoredPrompt]) -> None:
    """Store the chunks that the batch lacks. The caller must have locked the batch's row."""
    chunks = {digest: tokens for prompt in prompts for digest, tokens in prompt.chunks.items()}
    known = _read_chunks(connection, batch_pk, list(chunks))
    rows = [{"batch_pk": batch_pk, "digest": digest, "tokens": chunks[digest]} for digest in chunks.keys() - known]
    if rows:  # With RETURNING, SQLAlchemy inserts many rows in each statement.
        connection.execute(insert(token_chunks).returning(token_chunks.c.batch_pk), rows)


def unpack(connection: Connection, jobs: Sequence[Record]) -> list[bytes]:
    """Return the packed tokens of each of these rows, which have `batch_pk`, `chunks` and `tail`."""
    heads = {b"": b""}
    for batch_pk in {job.batch_pk for job in jobs} - {None}:
        list_digests = {job.chunks for job in jobs if job.batch_pk == batch_pk}
        stored_lists = _read_chunks(connection, batch_pk, list(list_digests))
        digest_lists = {key: list(pieces(stored, DIGEST_BYTES)) for key, stored in stored_lists.items()}
        needed = {digest for digests in digest_lists.values() for digest in digests}
        chunks = _read_chunks(connection, batch_pk, list(needed))
        for key, digests in digest_lists.items():
            heads[key] = b"".join(chunks[digest] for digest in digests)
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
