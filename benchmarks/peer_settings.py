"""The settings that are tried for llama-server and ik_llama.cpp on each workload, the fastest so far first."""

from dataclasses import dataclass
from itertools import groupby, pairwise

from benchmarks.contenders import Json
from benchmarks.workloads import ONE_AT_A_TIME


@dataclass(frozen=True)
class PeerSettings:
    slots: int
    flags: str
    merge: bool = False
    """Send requests with identical prompts as one request with `n`."""
    pin: bool = False
    """Cut the sorted requests into one queue for each slot, so that slots reuse their prefixes and decode together."""

    def __str__(self) -> str:
        return f"-np {self.slots} {self.flags}" + ", merged with n" * self.merge + ", pinned" * self.pin

    def queues(self, lines: list[Json]) -> list[list[Json]]:
        """The requests, sorted so that shared prefixes are neighbours, and a transcript's turns are in their order."""
        bodies = sorted((line["body"] for line in lines), key=_text)
        if self.merge:
            groups = [list(group) for _, group in groupby(bodies, key=lambda body: body["messages"])]
            return [[{**group[0], "n": len(group)} for group in groups]]
        if not self.pin:
            return [[body] for body in bodies]
        edges = pairwise(len(bodies) * slot // self.slots for slot in range(self.slots + 1))
        return [[{**body, "id_slot": slot} for body in bodies[start:stop]] for slot, (start, stop) in enumerate(edges)]


def _text(body: Json) -> str:
    return "\n".join(message["content"] for message in body["messages"])


def _one(flags: str) -> PeerSettings:
    return PeerSettings(1, flags)


def _pinned(slots: int, flags: str) -> PeerSettings:
    return PeerSettings(slots, flags, pin=True)


LLAMA = {
    "classify": [_one("-fa off"), _pinned(2, "-fa off"), _one("-fa on")],
    "docqa": [_pinned(8, "-fa off"), _pinned(8, "-fa on"), _one("-fa on")],
    "agent": [_pinned(6, "-fa off"), _pinned(6, "-fa on"), _one("-fa on")],
    "samples": [PeerSettings(24, "-kvu -fa on", merge=True), PeerSettings(24, "-kvu -fa off", merge=True)],
    "unique": [PeerSettings(32, "-fa on"), PeerSettings(32, "-fa off"), PeerSettings(16, "-fa on")],
    ONE_AT_A_TIME: [_one("-fa on"), _one("-fa off")],
}

_IK = "-rtr -fa on --jinja"
IK = {
    "classify": [_one(_IK), _one(f"{_IK} -mqkv"), _one("-fa on --jinja"), _pinned(2, _IK)],
    "docqa": [_one(_IK), _pinned(2, _IK), _pinned(4, _IK)],
    "agent": [_one(_IK), _pinned(2, _IK), _pinned(3, _IK)],
    "samples": [_one(_IK), _pinned(2, _IK)],
    "unique": [_one(_IK), PeerSettings(4, _IK), PeerSettings(8, _IK)],
    ONE_AT_A_TIME: [_one(f"{_IK} -mqkv"), _one(_IK), _one("-fa on --jinja")],
}

# On a hybrid model, a server can only go back to a checkpoint. llama-server takes one a micro-batch before each
# prompt's end, and ik_llama.cpp so many tokens before it as `-ctx-ckpt-t` says.
_HYBRID = "-fa on -cms 0 -ub"
HYBRID_LLAMA = LLAMA | {
    "classify": [_one(f"{_HYBRID} 64"), _pinned(2, f"{_HYBRID} 64"), _one(f"{_HYBRID} 128")],
    "docqa": [_one(f"{_HYBRID} 32"), _pinned(2, f"{_HYBRID} 64"), _pinned(2, f"{_HYBRID} 128")],
    "agent": [_one(f"{_HYBRID} 96"), _one(f"{_HYBRID} 128")],
    "samples": [*LLAMA["samples"], _one(f"{_HYBRID} 32")],
    "unique": [PeerSettings(16, "-fa on -ub 2048 --ctx-checkpoints 0"), PeerSettings(16, "-fa on")],
}

_HYBRID_IK = f"{_IK} -ub 1024 -ctx-ckpt-i 0 -ctx-ckpt-t"
HYBRID_IK = IK | {
    "classify": [_one(f"{_HYBRID_IK} 40 -muge"), _one(f"{_HYBRID_IK} 48"), _pinned(2, f"{_HYBRID_IK} 48")],
    "docqa": [_one(f"{_HYBRID_IK} 24"), _one(f"{_HYBRID_IK} 32"), _pinned(2, f"{_HYBRID_IK} 32")],
    "agent": [_one(f"{_HYBRID_IK} 80"), _one(f"{_HYBRID_IK} 96"), _pinned(2, f"{_HYBRID_IK} 80")],
    "unique": [_one(f"{_IK} -ctx-ckpt 0"), PeerSettings(16, f"{_IK} -ub 2048 -ctx-ckpt 0")],
}
