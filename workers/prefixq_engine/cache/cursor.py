"""A running sequence's place in the cache: what it takes from the tree, adds to it and holds alone."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from prefixq_engine.cache.path import TreePath
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.cache.prompt_trie import Fork
from prefixq_engine.cache.rolling import Stage
from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.cache.snapshot_planner import SnapshotPlanner
from prefixq_engine.tokens import Tokens

ANSWER_SLOTS = 64
"""Slots for an answer are taken so many at a time. Reserving all of `max_tokens` would mostly waste them."""


class Extent(NamedTuple):
    """Positions that a cursor has moved over, and the slots for them. `Piece` describes each field."""

    start: int
    stop: int
    slots: Slots
    stored: int
    stages: tuple[Stage, ...]


class Cursor:
    """It moves as steps are planned, so it is ahead of the pools until the planned step has run.

    Methods that take `tokens` take all of the sequence's: its prompt, then what has been generated.
    """

    def __init__(self, cache: PrefixCache, salt: str | None, tokens: Tokens, most_slots: int, skippable: int) -> None:
        """Stands behind the longest cached prefix of at most `skippable` tokens. Call `reserve` next."""
        self._cache = cache
        self._salt = salt
        self._most_slots = most_slots
        self.path = TreePath(cache.tree, salt)
        self.shared = self.path.follow(tokens[:skippable])
        """How much of the sequence the tree had at its start."""
        self._start_node = self.path.node
        self.position = self.shared
        """Tokens before this are computed, or will be in the planned step."""
        self.path.follow(tokens)

        self._rolling = NO_SLOTS
        """The slots of the window or recurrent state at `position`."""
        self._rolling_owned_from = 0
        """The rolling slots of earlier positions are shared with a snapshot or another sequence."""
        self._resumed_snapshot = 0
        self._planner: SnapshotPlanner | None = None

    def missing_slots(self, token_count: int) -> int:
        """The KV slots that it takes to start, beside those that it shares."""
        return min(token_count + ANSWER_SLOTS, self._most_slots) - len(self.path.slots)

    def reserve(self, token_count: int, running: Collection["Cursor"]) -> bool:
        """Takes the memory to run `token_count` tokens beside the `running`. If there is none, call `withdraw`."""
        wanted = self.missing_slots(token_count)
        if wanted > self._cache.tree.available:
            return False
        if rolling := self._cache.rolling:
            self.position, self._rolling, self._resumed_snapshot = rolling.latest(self._start_node)
            self._rolling_owned_from = self.position
            rolling.hold(self._rolling)
            has_plenty = rolling.pool.free > (len(running) + 1) * self._cache.needs.reach
            if running and not has_plenty and not rolling.make_room(rolling_growth([*running, self])):
                return False
        self.path.allocate(wanted)
        return True

    def plan_snapshots(
        self, prompt_length: int, likely_forks: list[int], past_forks: list[Fork], *, scored: bool
    ) -> None:
        """Lets the sequence take snapshots on its way, if it has rolling state and anything can share it."""
        if self._cache.rolling and self._salt is not None:
            self._cache.rolling.snapshots.visit(self._start_node)
            self._planner = SnapshotPlanner(
                prompt_length,
                likely_forks,
                past_forks,
                shared=self.shared,
                last_snapshot=self._resumed_snapshot,
                lead=1 if scored else 0,
            )

    def last_lost_snapshot(self) -> int:
        """The last position in its cached prefix whose snapshot was given up for lack of memory, or 0."""
        return max((node.stop for node in self._start_node.upwards() if node.lost_snapshot), default=0)

    def rolling_growth(self) -> int:
        """The rolling slots that it will take before those that it leaves behind are its own, and so come free."""
        owned = self.position - self._rolling_owned_from
        return min(self._most_slots - self.position, max(0, self._cache.needs.reach - owned))

    def prefill(self, tokens: Tokens, most: int, skippable: int, *, alone: bool) -> Extent | None:
        """Moves over up to `most` tokens, or returns None if there is no memory for one.

        They join the tree now, so that sequences which are planned later in the same step share them.
        """
        stored = self.path.follow(tokens)
        if self._cache.rolling is None:  # Another sequence may have computed more of it meanwhile.
            self.position = max(self.position, min(stored, skippable))
        start = self.position
        stop = min(start + most, len(tokens))
        if self._planner:
            self._planner.expect(self._cache.expected.forks(self._salt, tokens))

        stages: list[Stage] = []
        while True:
            point = self._planner.next_point(self.position, stop) if self._planner else None
            goal = point.position if point else stop
            if goal > self.position:
                if not self._advance(goal, stages, urgent=alone and not stages):
                    break
                self._publish(tokens, stages[-1].target if stages else NO_SLOTS)
            if point is None or self.position < goal:
                break
            self._snapshot(end=point.end)
        if self.position == start:
            return None
        return Extent(start, self.position, self.path.slots[: self.position], stored, tuple(stages))

    def decode(self, tokens: Tokens) -> Extent | None:
        """Moves over the newest token, which `tokens` may still lack. Returns None if there is no memory for it."""
        start = self.position
        if self._planner and self._planner.interval_has_passed(start):
            self.keep_state(tokens)
        if start == len(self.path.slots):
            available = self._cache.tree.available
            if not available:
                return None
            self.path.allocate(min(ANSWER_SLOTS, self._most_slots - start, available))
        stages: list[Stage] = []
        if self._cache.rolling is None:
            self.position += 1
        elif not self._advance(start + 1, stages, urgent=True):
            return None
        return Extent(start, start + 1, self.path.slots[: start + 1], self.path.node.stop, tuple(stages))

    def keep_state(self, tokens: Tokens) -> None:
        """Lets other sequences go on from `position`."""
        self._publish(tokens, self._rolling)
        self._snapshot()

    def release(self, tokens: Tokens) -> None:
        """Ends the cursor. What it has computed stays cached, for a next turn or for the sequence's own return."""
        self._publish(tokens, self._rolling)
        if self._planner and self.position and not self._planner.in_one_off_suffix(self.position):
            self._snapshot(end=True)
        self.withdraw()

    def withdraw(self) -> None:
        """Ends the cursor, and adds nothing to the tree."""
        if self._cache.rolling:
            self._cache.rolling.release(self._rolling)
        self.path.leave()

    def _snapshot(self, *, end: bool = False) -> None:
        """Keeps the rolling state at `position`, which must be in the tree. `end` is that of a prompt or an answer."""
        if self._cache.rolling and self._planner:
            node = self._cache.tree.cut(self.path.node, self.position)
            self._cache.rolling.snapshots.take(node, self._rolling, end=end)
            self._planner.note_snapshot(self.position)
            self._rolling_owned_from = self.position

    def _advance(self, goal: int, stages: list[Stage], *, urgent: bool) -> bool:
        """Moves towards `goal`, as far as there are rolling slots for it. Returns whether there were any."""
        if self._cache.rolling is None:
            self.position = goal
            return True
        moved = self._cache.rolling.advance(self._rolling, goal - self.position, urgent=urgent)
        if moved is None:
            return False
        stage, self._rolling = moved
        stages.append(stage)
        self.position += stage.rows
        return True

    def _publish(self, tokens: Tokens, newest_rolling: Slots) -> None:
        self.path.publish(tokens[: self.position])
        if self._cache.rolling:
            self._cache.rolling.tag(self.path.node, self.position, newest_rolling)


def rolling_growth(cursors: Iterable[Cursor]) -> int:
    """The rolling slots that these still need to run to their ends together."""
    return sum(cursor.rolling_growth() for cursor in cursors)
