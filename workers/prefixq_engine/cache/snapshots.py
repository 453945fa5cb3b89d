"""The snapshots in memory, and which of them to give up when it runs out."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from prefixq_engine.cache.prefix_tree import Node
from prefixq_engine.cache.prompt_trie import PromptTrie
from prefixq_engine.cache.slots import SlotPool, Slots

MOST_SNAPSHOTS = 512
EVICTED_TOGETHER = 1 / 32
"""Ranking hundreds of snapshots takes milliseconds, so up to this share of them goes at once."""
END_STRETCH = 16_384
REUSE_STRETCH = 512
"""A prompt is as likely to go on from a fresh end, or from a snapshot for each time that it was used again, as to fork
somewhere in a stretch of so many tokens."""


@dataclass
class Snapshot:
    """Keeps the rolling state at the end of a node."""

    slots: Slots
    passed_at: int
    """When a sequence last went through it, counted in admissions."""
    end: bool = False
    """It is the end of a prompt or an answer, and nothing has gone beyond it since."""
    uses: int = 0


def deepest_snapshot(node: Node | None) -> Node | None:
    """The last node on the way to `node` that has one."""
    while node is not None and not node.has_snapshot:
        node = node.parent
    return node


class Snapshots:
    def __init__(self, pool: SlotPool, expected: PromptTrie) -> None:
        self._pool = pool
        self._expected = expected
        self._clock = 0
        self.by_node: dict[Node, Snapshot] = {}
        self.taken = 0

    def take(self, node: Node, slots: Slots, *, end: bool) -> None:
        """Keeps the state in `slots` as that at the end of `node`, unless that has a snapshot already."""
        if node not in self.by_node:
            if len(self.by_node) >= MOST_SNAPSHOTS:
                self.evict(lambda _: True, awaited_too=True)
            self._pool.retain(slots)
            self.by_node[node] = Snapshot(slots, self._clock)
            node.note_snapshot()
            self.taken += 1
        self.by_node[node].end |= end

    def visit(self, node: Node) -> None:
        """Note that a sequence has started below `node`."""
        self._clock += 1
        passed = [step for step in node.upwards() if step.has_snapshot]
        for step in passed:
            self.by_node[step].passed_at = self._clock
            self.by_node[step].end &= step is passed[0]
        if passed:
            self.by_node[passed[0]].uses += 1

    def drop(self, node: Node, *, for_memory: bool = False) -> None:
        self._pool.release(self.by_node.pop(node).slots)
        node.note_snapshot_dropped(for_memory=for_memory)

    def evict(self, helps: Callable[[Slots], bool], *, awaited_too: bool) -> bool:
        """Give up the least valuable of the snapshots whose release `helps`. Returns whether there was any.

        Those from which waiting prompts will start go last, one at a time, and only with `awaited_too`.
        """
        saved: dict[Node, int] = {}
        below: dict[Node, list[Node]] = defaultdict(list)
        for node in self.by_node:
            above = deepest_snapshot(node.parent)
            saved[node] = node.stop - (above.stop if above else 0)
            if above is not None:
                below[above].append(node)

        def worth(node: Node) -> float:
            """The tokens it saves, times its likely uses. Those grow with the stretch that it serves, up to the next
            snapshot, so the snapshots of one history thin out evenly. They fade as the history goes unused."""
            snapshot = self.by_node[node]
            stretch = max([saved[following] for following in below.get(node, ())], default=saved[node])
            stretch += END_STRETCH * snapshot.end + REUSE_STRETCH * max(0, snapshot.uses - 1)
            return saved[node] * stretch / (1 + self._clock - snapshot.passed_at)

        chosen: list[Node] = []
        neighbours: set[Node | None] = set()
        """Of the chosen ones. They will be worth more, and may be awaited."""
        first_awaited = None
        for node in sorted(self.by_node, key=worth):
            if node in neighbours or not helps(self.by_node[node].slots):
                continue
            if self._awaited(node, below.get(node, [])):
                first_awaited = first_awaited or node
                continue
            chosen.append(node)
            neighbours.update([deepest_snapshot(node.parent)], below.get(node, ()))
            if len(chosen) + 1 > EVICTED_TOGETHER * len(self.by_node):
                break
        if awaited_too and first_awaited and not chosen:
            chosen = [first_awaited]
        for node in chosen:
            self.drop(node, for_memory=True)
        return bool(chosen)

    def _awaited(self, node: Node, below: list[Node]) -> bool:
        """Whether this is the deepest snapshot on the way of some waiting prompt."""
        if not self._expected or not (passing := self._expected.beginning_with(node.salt, node.prefix())):
            return False
        return passing > sum(self._expected.beginning_with(node.salt, deeper.prefix()) for deeper in below)
