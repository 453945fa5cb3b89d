"""A part's key is a hash of all that decides its contents, so it doesn't depend on how any tree was cut."""

import hashlib
import json
from collections.abc import Mapping

from prefixq_engine.checkpoints.store import Part
from prefixq_engine.numerics import Numerics
from prefixq_engine.tokens import Tokens

FORMAT_VERSION = 1
BLOCK = 256


class Chain:
    """The parts that the prefixes of one prompt would have."""

    def __init__(self, model: str, salt: str, tokens: Tokens, numerics: Numerics) -> None:
        """`model` is its files' fingerprint."""
        self.numerics = numerics
        self._tokens = tokens.astype("<i4", copy=False)
        identity = json.dumps(["prefixq", FORMAT_VERSION, numerics.version, numerics.variant, model, salt])
        running = hashlib.sha256(hashlib.sha256(identity.encode()).digest())
        self._hashes = [running.copy()]
        for stop in range(BLOCK, len(tokens) + 1, BLOCK):
            running.update(self._tokens[stop - BLOCK : stop].tobytes())
            self._hashes.append(running.copy())
        self.edges = [each.hexdigest() for each in self._hashes]
        """The key of the empty prefix, then that of each block."""

    def blocks(self, stop: int) -> list[Part]:
        return [Part(self.edges[n + 1], self.edges[n], n * BLOCK, (n + 1) * BLOCK, False) for n in range(stop // BLOCK)]

    def resume(self, stop: int) -> Part:
        count = stop // BLOCK
        running = self._hashes[count].copy()
        # The odd length keeps it apart from any block's key.
        running.update(self._tokens[count * BLOCK : stop].tobytes() + b"R")
        return Part(running.hexdigest(), self.edges[count], count * BLOCK, stop, True)

    def passes(self, resume: Part) -> bool:
        return resume.stop <= len(self._tokens) and self.resume(resume.stop) == resume

    def stored(self, children: Mapping[str, set[Part]], blocks: set[str]) -> tuple[int, list[int]]:
        """How far the prompt's blocks are stored without a gap, and at which positions there it has checkpoints."""
        count = next((n for n, key in enumerate(self.edges[1:]) if key not in blocks), len(self.edges) - 1)
        candidates = {part.stop for edge in self.edges[: count + 1] for part in children.get(edge, ())}
        parts = (self.resume(stop) for stop in sorted(candidates) if stop <= len(self._tokens))
        return count * BLOCK, [part.stop for part in parts if part in children[part.parent]]
