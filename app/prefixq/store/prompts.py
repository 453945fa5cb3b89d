"""Tokenised prompts at rest, as little-endian 32-bit ids. What a batch's lines share is stored once."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from sqlalchemy import Connection, bindparam, func, insert, select

from prefixq.store.columns import Record
from prefixq.store.schema import jobs, token_chunks

DTYPE = "<i4"
TOKEN_BYTES = 4
CHUNK_BYTES = 128 * TOKEN_BYTES
DIGEST_BYTES = 16
HASHED_BYTES = 32 * TOKEN_BYTES
"""A sort key has one hash for each run of so many bytes."""
HASH_BYTES = 2
MAX_KEY_BYTES = 2048
KEYED_BYTES = MAX_KEY_BYTES // HASH_BYTES * HASHED_BYTES
"""A sort key covers so much of a prompt."""
BLOCK_BYTES = 8 * CHUNK_BYTES
QUERY_KEYS = 500

_CHUNKS = select(token_chunks.c.digest, token_chunks.c.tokens).where(
    token_chunks.c.batch_pk == bindparam("batch_pk"), token_chunks.c.digest.in_(bindparam("digests", expanding=True))
)
_DIGEST_LIST = (token_chunks.c.batch_pk == jobs.c.batch_pk, token_chunks.c.digest == jobs.c.chunks)
_DIGEST_LIST_BYTES = select(func.length(token_chunks.c.tokens)).where(*_DIGEST_LIST).scalar_subquery()
JOB_TOKEN_BYTES = func.coalesce(_DIGEST_LIST_BYTES, 0) * (CHUNK_BYTES // DIGEST_BYTES) + func.length(jobs.c.tail)
"""The size of what `unpack` returns for a job."""


@dataclass(frozen=True)
class StoredPrompt:
    sort_key: bytes
    chunks: dict[bytes, bytes]
    """By digest."""
    contents: bytes
    """The digest of the list of its chunks' digests. That list is stored like a chunk, and so shared too."""
    tail: bytes
    """The tokens behind the last whole chunk."""


@dataclass(frozen=True)
class _Hashed:
    """What a stretch of tokens adds to a prompt."""

    state: bytes
    """Of the running hash, behind these tokens."""
    key: bytes
    digests: bytes
    """Of its whole chunks, end to end."""
    chunks: dict[bytes, bytes]


def pack(tokens: bytes, salt: str | None, *, in_batch: bool) -> StoredPrompt:
    """Split a prompt into chunks and a tail. Chunks belong to a batch, so a single job is all tail.

    The sort key has two bytes of a running hash for every 32 tokens, so prompts with a common prefix get keys with one.
    A chance match only brings an unrelated job into a claim. What is shared is decided by the engine, on the tokens.
    """
    cut = len(tokens) // CHUNK_BYTES * CHUNK_BYTES
    if not in_batch:
        cut = min(cut, KEYED_BYTES)
    hash_head = _hash_short_head if cut <= KEYED_BYTES else _hash_head
    head = hash_head(salt or "", tokens[:cut])
    tail_key = _hash_runs(head.state, tokens[cut:KEYED_BYTES])[1]
    sort_key = b"" if salt is None else head.key[:MAX_KEY_BYTES] + tail_key
    if not in_batch or not cut:
        return StoredPrompt(sort_key=sort_key, chunks={}, contents=b"", tail=tokens)
    contents = _digest(head.digests)
    chunks = head.chunks | {contents: head.digests}
    return StoredPrompt(sort_key=sort_key, chunks=chunks, contents=contents, tail=tokens[cut:])


def _hash_head(salt: str, whole_chunks: bytes) -> _Hashed:
    seed = _digest(salt.encode(errors="surrogatepass"))
    return _hash_in_turn(seed, pieces(whole_chunks, BLOCK_BYTES), _hash_block)


def _hash_in_turn(state: bytes, parts: Iterable[bytes], hash_part: Callable[[bytes, bytes], _Hashed]) -> _Hashed:
    keys = []
    digests = []
    chunks = {}
    for part in parts:
        hashed = hash_part(state, part)
        state = hashed.state
        keys.append(hashed.key)
        digests.append(hashed.digests)
        chunks.update(hashed.chunks)
    return _Hashed(state=state, key=b"".join(keys), digests=b"".join(digests), chunks=chunks)


# These are cached, since most of a batch's tokens follow the same ones as in the line before. Each holds about 5 MB.
_hash_short_head = lru_cache(maxsize=16)(_hash_head)


@lru_cache(maxsize=512)
def _hash_block(state: bytes, block: bytes) -> _Hashed:
    return _hash_in_turn(state, pieces(block, CHUNK_BYTES), _hash_chunk)


@lru_cache(maxsize=4096)
def _hash_chunk(state: bytes, chunk: bytes) -> _Hashed:
    state, key = _hash_runs(state, chunk)
    digest = _digest(chunk)
    return _Hashed(state=state, key=key, digests=digest, chunks={digest: chunk})


def _hash_runs(state: bytes, tokens: bytes) -> tuple[bytes, bytes]:
    """Return the running hash behind the whole runs of these tokens, and what they add to the sort key."""
    key = b""
    for stop in range(HASHED_BYTES, len(tokens) + 1, HASHED_BYTES):
        state = hashlib.sha256(state + tokens[stop - HASHED_BYTES : stop]).digest()
        key += state[:HASH_BYTES]
    return state, key


def save_chunks(connection: Connection, batch_pk: int, prompts: Iterable[StoredPrompt]) -> None:
    """Store the chunks that the batch lacks. The caller must have locked the batch's row."""
    by_contents = {prompt.contents: prompt.chunks for prompt in prompts}
    chunks = {digest: tokens for of_prompt in by_contents.values() for digest, tokens in of_prompt.items()}
    known = _read_chunks(connection, batch_pk, list(chunks))
    rows = [{"batch_pk": batch_pk, "digest": digest, "tokens": chunks[digest]} for digest in chunks.keys() - known]
    if rows:  # With RETURNING, SQLAlchemy inserts many rows in each statement.
        connection.execute(insert(token_chunks).returning(token_chunks.c.batch_pk), rows)


def unpack(connection: Connection, rows: Sequence[Record]) -> list[bytes]:
    """Return the packed tokens of each of these rows, which have `batch_pk`, `chunks` and `tail`."""
    heads = {b"": b""}
    for batch_pk in {job.batch_pk for job in rows} - {None}:
        list_digests = {job.chunks for job in rows if job.batch_pk == batch_pk} - {b""}
        stored_lists = _read_chunks(connection, batch_pk, list(list_digests))
        digest_lists = {key: list(pieces(stored, DIGEST_BYTES)) for key, stored in stored_lists.items()}
        needed = {digest for digests in digest_lists.values() for digest in digests}
        chunks = _read_chunks(connection, batch_pk, list(needed))
        for key, digests in digest_lists.items():
            heads[key] = b"".join(chunks[digest] for digest in digests)
    return [heads[job.chunks] + job.tail for job in rows]


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def _read_chunks(connection: Connection, batch_pk: int, digests: list[bytes]) -> dict[bytes, bytes]:
    chunks: dict[bytes, bytes] = {}
    for start in range(0, len(digests), QUERY_KEYS):
        wanted = {"batch_pk": batch_pk, "digests": digests[start : start + QUERY_KEYS]}
        chunks.update(connection.execute(_CHUNKS, wanted).all())
    return chunks


def pieces(data: bytes, size: int) -> Iterator[bytes]:
    return (data[start : start + size] for start in range(0, len(data), size))
