"""What checkpoints ask of the prefix cache: which prefixes it has, and slots to restore others into."""

from prefixq_engine.cache.cursor import Cursor, rolling_growth
from prefixq_engine.cache.path import TreePath
from prefixq_engine.cache.prefix_cache import PrefixCache
from prefixq_engine.cache.slots import NO_SLOTS, Slots
from prefixq_engine.scheduling.scheduler import Scheduler
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.tokens import Tokens


class PrefixSlots:
    """The slots of one prefix, as another thread may use them while the scheduler goes on."""

    def __init__(self, cache: PrefixCache, slots: Slots, rolling: Slots, cached: int = 0) -> None:
        self.slots = slots.copy()
        """By position."""
        self.rolling = rolling
        self.cached = cached
        """For a prefix that is to be restored: the slots before this position are the tree's, and filled."""
        self._pool = cache.pool
        self._tags = cache.pool.tags(slots)
        self._rolling_pool = cache.rolling.pool if cache.rolling else cache.pool
        self._rolling_tags = self._rolling_pool.tags(rolling)

    def intact(self, start: int, stop: int, *, rolling: bool) -> bool:
        """Whether these slots still hold the prefix. A slot's tag changes before anything is written to it."""
        if rolling and not self._rolling_pool.current(self._rolling_tags).all():
            return False
        return bool(self._pool.current(self._tags[start:stop]).all())


def cached_length(cache: PrefixCache, salt: str | None, prefix: Tokens) -> int:
    """How much of a prefix memory can give. Asking marks that part as recently used."""
    path = TreePath(cache.tree, salt)
    length = path.follow(prefix)
    if cache.rolling:
        length = cache.rolling.latest(path.node).position
    path.leave()
    return length


def bytes_beyond(cache: PrefixCache, start: int, stop: int) -> int:
    """The state that takes a prefix of `start` tokens to `stop`. Window and recurrent state is replaced whole."""
    needs = cache.needs
    return (stop - start) * needs.token_bytes + min(needs.reach, stop) * needs.rolling_bytes


def prefix_in_memory(cache: PrefixCache, cursor: Cursor, most: int) -> PrefixSlots:
    """The longest prefix of a running sequence, of at most so many tokens, whose whole state is in memory."""
    if cache.rolling is None:
        return PrefixSlots(cache, cursor.path.slots[:most], NO_SLOTS)
    state = cache.rolling.latest(cache.tree.cut(cursor.path.node, most))
    return PrefixSlots(cache, cursor.path.slots[: state.position], state.slots)


class Reservation:
    """Slots to restore a prefix into, which no sequence can reach. End it with `publish` or `release`."""

    def __init__(self, cache: PrefixCache, path: TreePath, prefix: Tokens, rolling: Slots) -> None:
        self._cache = cache
        self._path = path
        self._prefix = prefix
        self.slots = PrefixSlots(cache, path.slots, rolling, cached=path.node.stop)

    def publish(self) -> None:
        """Puts the prefix into the tree. All its slots must have been filled."""
        self._path.publish(self._prefix)
        if rolling := self._cache.rolling:
            rolling.tag(self._path.node, len(self._prefix), self.slots.rolling)
            rolling.snapshots.take(self._path.node, self.slots.rolling, end=True)
        self.release()

    def release(self) -> None:
        if self._cache.rolling:
            self._cache.rolling.release(self.slots.rolling)
        self._path.leave()


def reserve(scheduler: Scheduler, sequence: Sequence, length: int, *, first_in_line: bool) -> Reservation | None:
    """For the first tokens of a waiting sequence. Returns None if there is no room.

    The first in line may preempt others, as it would to start. Any other leaves half to those before it.
    """
    prefix = sequence.tokens[:length]
    while (reservation := _try_to_reserve(scheduler, sequence.salt, prefix, first_in_line)) is None:
        missing = length - cached_length(scheduler.cache, sequence.salt, prefix)
        if not (first_in_line and scheduler.make_way(sequence, missing)):
            break
    return reservation


def _try_to_reserve(scheduler: Scheduler, salt: str | None, prefix: Tokens, first_in_line: bool) -> Reservation | None:
    cache = scheduler.cache
    path = TreePath(cache.tree, salt)
    missing = len(prefix) - path.follow(prefix)
    room = cache.tree.available if first_in_line else cache.tree.available // 2
    rolling_count = min(cache.needs.reach, len(prefix))
    if missing > room or not _make_rolling_room(scheduler, rolling_count, first_in_line):
        path.leave()
        return None
    rolling = cache.rolling.allocate(rolling_count) if cache.rolling else NO_SLOTS
    path.allocate(missing)
    return Reservation(cache, path, prefix, rolling)


def _make_rolling_room(scheduler: Scheduler, count: int, first_in_line: bool) -> bool:
    rolling = scheduler.cache.rolling
    if rolling is None:
        return True
    if scheduler.running:
        return rolling.make_room(count + rolling_growth(scheduler.running.values()))
    return first_in_line and rolling.free_up(count, awaited_too=True)
