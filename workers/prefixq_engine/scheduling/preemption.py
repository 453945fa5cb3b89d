"""Which running sequences may have to give up their memory, and to whom."""

from collections.abc import Collection, Container, Iterable

from prefixq_engine.cache.cursor import Cursor
from prefixq_engine.scheduling.sequence import Sequence
from prefixq_engine.scheduling.shares import Party, Shares


def owing_a_start(
    newcomer: Sequence, running: Iterable[Sequence], shares: Shares, backfilled: Container[Sequence]
) -> list[Sequence]:
    """Those that give way to a waiting sequence. `running` has the oldest first.

    All of a lower priority do. Of a tenant that is ahead, those do that took memory while another waited for it, and
    those that would lose less than it is ahead. Its oldest stays, so two tenants cannot undo each other for ever.
    """
    owing = []
    seen: set[Party] = set()
    for sequence in running:
        if sequence.priority != newcomer.priority:
            owes = sequence.priority < newcomer.priority
        else:
            lead = shares.lead(sequence.party) - shares.lead(newcomer.party)
            owes = lead > 0 if sequence in backfilled else sequence.party in seen and lead > len(sequence.tokens)
        seen.add(sequence.party)
        if owes:
            owing.append(sequence)
    return owing


def owing_growth(growing: Sequence, running: Collection[Sequence]) -> list[Sequence]:
    """Those that give way to a running sequence, which may be among them.

    The oldest of the highest priority stays, so whatever fits alone finishes. If it outgrows the pools alone, it too
    waits, for larger ones.
    """
    if len(running) == 1:
        return [growing]
    first = max(running, key=lambda sequence: sequence.priority)
    return [sequence for sequence in running if sequence is not first and sequence.priority <= growing.priority]


def held_slots(cursors: Collection[Cursor]) -> int:
    """The KV slots that these keep from being evicted."""
    nodes = {node for cursor in cursors for node in cursor.path.node.upwards()}
    own = sum(len(cursor.path.slots) - cursor.path.node.stop for cursor in cursors)
    return own + sum(len(node.tokens) for node in nodes)
