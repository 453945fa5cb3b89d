"""A part's key is a hash of all that decides its contents, so it doesn't depend on how any tree was cut."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass

from prefixq_engine.checkpoints.store import Part
from prefixq_engine.numerics import Numerics
from prefixq_engine.tokens import Tokens

FORMAT_VERSION = 1
BLOCK = 256


class PartIndex:
    """The result of a store's `find`."""

    def __init__(self, parts: list[Part]) -> None:
        self.blocks = {part.key for part in parts if not part.resumes}
        self.resumes: dict[str, set[Part]] = defaultdict(set)
        """By the key of the block before them."""
        for part in parts:
            if part.resumes:
                self.resumes[part.parent].add(part)


@dataclass(frozen=True)
class FoundParts:
    """What is stored of one prompt. It is false if nothing is."""

    blocks: list[Part]
    """From the first on, without a gap."""
    resumes: list[Part]
    """Those whose blocks are all there, the longest last."""

    def __bool__(self) -> bool:
        return bool(self.blocks or self.resumes)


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
        """The whole blocks of the first `stop` tokens."""
        return [
            Part(key=self.edges[n + 1], parent=self.edges[n], start=n * BLOCK, stop=(n + 1) * BLOCK, resumes=False)
            for n in range(stop // BLOCK)
        ]

    def resume(self, stop: int) -> Part:
        """The resume object of the checkpoint of the first `stop` tokens."""
        count = stop // BLOCK
        running = self._hashes[count].copy()
        # The odd length keeps it apart from any block's key.
        running.update(self._tokens[count * BLOCK : stop].tobytes() + b"R")
        return Part(key=running.hexdigest(), parent=self.edges[count], start=count * BLOCK, stop=stop, resumes=True)

    def passes(self, resume: Part) -> bool:
        """Whether the checkpoint with this resume object is a prefix of the prompt."""
        return resume.stop <= len(self._tokens) and self.resume(resume.stop) == resume

    def find(self, index: PartIndex) -> FoundParts:
        count = 0
        while count + 1 < len(self.edges) and self.edges[count + 1] in index.blocks:
            count += 1
        following = (part for edge in self.edges[: count + 1] for part in index.resumes.get(edge, ()))
        resumes = sorted(filter(self.passes, following), key=lambda part: part.stop)
        return FoundParts(self.blocks(count * BLOCK), resumes)
