import hashlib
import random

import pytest

from prefixq.store import prompts


def digest(data):
    return hashlib.sha256(data).digest()[:16]


def plainly_packed(tokens, salt):
    """The sort key and the chunks' digests as releases have stored them, computed without any cache."""
    state, key = digest(salt.encode()), b""
    for stop in range(128, len(tokens) + 1, 128):
        state = hashlib.sha256(state + tokens[stop - 128 : stop]).digest()
        key += state[:2]
    return key[:2048], b"".join(digest(tokens[stop - 512 : stop]) for stop in range(512, len(tokens) + 1, 512))


@pytest.mark.parametrize("count", [1, 32, 127, 128, 1024, 1025, 3000, 32_768, 33_000])
def test_a_prompt_is_stored_as_ever_whatever_was_packed_before(count):
    tokens = random.Random(0).randbytes(4 * 33_000)[: 4 * count]
    for salt in ("ann:", "bob:"):
        key, digests = plainly_packed(tokens, salt)
        stored = prompts.pack(tokens, salt, in_batch=True)
        assert (stored.sort_key, stored.chunks.get(stored.contents, b"")) == (key, digests)
        assert b"".join(stored.chunks[each] for each in prompts.pieces(digests, 16)) + stored.tail == tokens
        assert prompts.pack(tokens, salt, in_batch=False) == prompts.StoredPrompt(key, {}, b"", tokens)
    assert prompts.pack(tokens, None, in_batch=True).sort_key == b""
