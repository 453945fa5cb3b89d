"""All that is cached, with state as slot numbers. Running sequences use it through a `Cursor`."""

from prefixq_engine.cache.budget import MemoryNeeds, PoolSizes
from prefixq_engine.cache.prefix_tree import PrefixTree
from prefixq_engine.cache.prompt_trie import PromptTrie
from prefixq_engine.cache.rolling import RollingCache
from prefixq_engine.cache.scores import ScoreCache
from prefixq_engine.cache.slots import TaggedPool


class PrefixCache:
    def __init__(self, needs: MemoryNeeds, sizes: PoolSizes) -> None:
        self.needs = needs
        self.expected = PromptTrie()
        """The prompts that wait, here or in the queue, each without its last token."""
        self.reset(sizes)

    def reset(self, sizes: PoolSizes) -> None:
        """Starts over with empty pools. No cursor or path may be in use."""
        self.sizes = sizes
        self.pool = TaggedPool(sizes.tokens)
        """The slots of full attention's keys and values."""
        self.rolling = RollingCache(sizes.rolling, self.needs, self.expected) if sizes.rolling else None
        """None for a model without window or recurrent layers."""
        self.tree = PrefixTree(self.pool, self.rolling.snapshots.drop if self.rolling else lambda _: None)
        self.scores = ScoreCache()

    def settle(self) -> None:
        """Call when the planned step has run. The rolling slots that it moved on from may then be written again."""
        if self.rolling:
            self.rolling.settle()

    def memory_use(self) -> dict[str, tuple[int, int]]:
        """For each kind of state: the bytes in use, and the bytes that there are. Any thread may ask."""
        pools = {"full": (self.pool, self.needs.token_bytes)}
        if rolling := self.rolling:
            pools["window" if self.needs.window else "recurrent"] = (rolling.pool, self.needs.rolling_bytes)
        return {kind: (pool.used * size, pool.capacity * size) for kind, (pool, size) in pools.items()}
