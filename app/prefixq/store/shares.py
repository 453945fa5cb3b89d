"""Fair share between tenants, by start-time fair queueing: the one that has been served least goes next."""

from collections.abc import Sequence

from sqlalchemy import Connection, insert, select, update

from prefixq.store.schema import shares

CLOCK = ""
"""In place of a tenant: where the latest turn started. Nobody stands behind that, so idle time earns no credit."""


def next_turn(connection: Connection, model_pk: int, tenants: Sequence[str]) -> tuple[str, int]:
    """Returns the tenant, and the work that it counts as having had."""
    query = select(shares.c.tenant, shares.c.served).where(shares.c.model_pk == model_pk)
    served = {row.tenant: row.served for row in connection.execute(query)}
    start, tenant = min((max(served.get(tenant, 0), served.get(CLOCK, 0)), tenant) for tenant in tenants)
    return tenant, start


def charge(connection: Connection, model_pk: int, tenant: str, start: int, tokens: int) -> None:
    for name, served in ((CLOCK, start), (tenant, start + tokens)):
        row = {"model_pk": model_pk, "tenant": name}
        if not connection.execute(update(shares).filter_by(**row).values(served=served)).rowcount:
            connection.execute(insert(shares).values(**row, served=served))
