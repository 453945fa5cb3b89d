"""The slots of one prefix, as another thread may hold them while the scheduler goes on."""

from prefixq_engine.cache.slots import Slots, TaggedPool


class PrefixState:
    def __init__(
        self, pool: TaggedPool, slots: Slots, rolling_pool: TaggedPool, rolling: Slots, cached: int = 0
    ) -> None:
        self.slots = slots.copy()
        """By position."""
        self.rolling = rolling
        self.cached = cached
        """For a prefix that is to be restored: the slots before this position are the tree's, and filled."""
        self._pool, self._tags = pool, pool.tags(slots)
        self._rolling_pool, self._rolling_tags = rolling_pool, rolling_pool.tags(rolling)

    def intact(self, start: int, stop: int, *, rolling: bool) -> bool:
        """Whether these slots still hold the prefix. A slot's tag changes before anything is written to it."""
        if rolling and not self._rolling_pool.current(self._rolling_tags).all():
            return False
        return bool(self._pool.current(self._tags[start:stop]).all())
