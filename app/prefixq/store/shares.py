"""The tokens that each tenant has really used. Among those that compete, the one that has used least is claimed for."""

from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, insert, select, update

from prefixq.store.schema import shares

CLOCK = ""
"""The row under this name holds the virtual time. No tenant counts as served less, so idle time earns no credit."""


def next_tenant(connection: Connection, model_pk: int, tenants: Sequence[str]) -> str:
    """Return the one that has used least, and move the virtual time there. The caller must have locked the model."""
    query = select(shares.c.tenant, shares.c.served).where(shares.c.model_pk == model_pk)
    stored = {row.tenant: row.served for row in connection.execute(query.where(shares.c.tenant.in_([CLOCK, *tenants])))}
    clock = stored.get(CLOCK, 0)
    served, tenant = min((max(stored.get(tenant, 0), clock), tenant) for tenant in tenants)
    for name in (CLOCK, tenant):
        if name not in stored:
            connection.execute(insert(shares).values(model_pk=model_pk, tenant=name, served=served))
        elif stored[name] < served:
            _add(connection, model_pk, name, served - stored[name])
    return tenant


def charge(connection: Connection, model_pk: int, tokens_by_tenant: Mapping[str, int]) -> None:
    """Count the tokens that were computed for jobs which have ended."""
    for tenant, tokens in sorted(tokens_by_tenant.items()):
        _add(connection, model_pk, tenant, tokens)


def _add(connection: Connection, model_pk: int, tenant: str, tokens: int) -> None:
    own_row = update(shares).filter_by(model_pk=model_pk, tenant=tenant)
    connection.execute(own_row.values(served=shares.c.served + tokens))
