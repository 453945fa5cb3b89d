"""Fair shares between tenants, by start-time fair queueing: the one that has been served least goes next."""

from collections.abc import Sequence

from sqlalchemy import Connection, insert, select, update

from prefixq.store.schema import shares

CLOCK = ""
"""The row under this name holds the virtual time. No tenant counts as served less, so idle time earns no credit."""


def least_served(connection: Connection, model_pk: int, tenants: Sequence[str]) -> tuple[str, int]:
    """Return the tenant that goes next, and the tokens that it counts as having been served."""
    query = select(shares.c.tenant, shares.c.served).where(shares.c.model_pk == model_pk)
    stored = {row.tenant: row.served for row in connection.execute(query)}
    clock = stored.get(CLOCK, 0)
    served, tenant = min((max(stored.get(tenant, 0), clock), tenant) for tenant in tenants)
    return tenant, served


def charge(connection: Connection, model_pk: int, tenant: str, served: int, tokens: int) -> None:
    """Add a claim's tokens to what `least_served` returned, and move the virtual time to the claim's start."""
    _set_served(connection, model_pk, CLOCK, served)
    _set_served(connection, model_pk, tenant, served + tokens)


def _set_served(connection: Connection, model_pk: int, tenant: str, served: int) -> None:
    row = {"model_pk": model_pk, "tenant": tenant}
    updated = connection.execute(update(shares).filter_by(**row).values(served=served)).rowcount
    if not updated:
        connection.execute(insert(shares).values(**row, served=served))
