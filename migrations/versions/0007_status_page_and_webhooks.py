"""A batch's failures by cause, the indexes that list a tenant's batches, and the webhooks that are still to be sent."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

OPEN = "(status IN ('validating', 'in_progress', 'finalizing', 'cancelling')) IS TRUE"
ENDED = "(status IN ('completed', 'failed', 'cancelled', 'expired')) IS TRUE"
FAILED_JOBS = sa.text("""
    SELECT line, custom_id, error FROM jobs
    WHERE batch_pk = :batch_pk AND line > :after AND error IS NOT NULL ORDER BY line LIMIT 1000
""")


def upgrade() -> None:
    op.add_column("batches", sa.Column("failure_causes", sa.Text()))
    op.add_column("batches", sa.Column("webhook_due_at", sa.Double()))
    op.add_column("batches", sa.Column("webhook_attempts", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("installation", sa.Column("has_webhook", sa.Boolean(), nullable=False, server_default=sa.false()))
    _add_index("ix_batches_open", ["scope", "tenant", "pk"], OPEN)
    _add_index("ix_batches_ended", ["scope", "tenant", "pk"], ENDED)
    _add_index("ix_batches_webhook", ["webhook_due_at"], "webhook_due_at IS NOT NULL")

    connection = op.get_bind()
    store_causes = sa.text("UPDATE batches SET failure_causes = :causes WHERE pk = :pk")
    for pk in connection.scalars(sa.text("SELECT pk FROM batches WHERE failed > 0")).all():
        connection.execute(store_causes, {"pk": pk, "causes": json.dumps(_causes(connection, pk))})


def _add_index(name: str, columns: list[str], condition: str) -> None:
    op.create_index(name, "batches", columns, sqlite_where=sa.text(condition), postgresql_where=sa.text(condition))


def _causes(connection: sa.Connection, batch_pk: int) -> list[dict[str, Any]]:
    """Group a batch's failed jobs by their error's code."""
    causes: dict[str, dict[str, Any]] = {}
    after = 0
    while page := connection.execute(FAILED_JOBS, {"batch_pk": batch_pk, "after": after}).all():
        for job in page:
            error = json.loads(job.error)
            example = {"message": error["message"][:500], "custom_id": json.loads(job.custom_id)}
            cause = causes.setdefault(error["code"], {"code": error["code"], "param": None, "count": 0, **example})
            cause["count"] += 1
        after = page[-1].line
    return list(causes.values())
