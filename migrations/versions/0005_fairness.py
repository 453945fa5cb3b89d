"""Priorities for keys and batches, an index of suspects, and dispatchers that take turns and count their crashes.

Existing keys have no cap.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

DUE_BATCH = (
    "(status IN ('validating', 'finalizing', 'cancelling')"
    " OR (status = 'in_progress' AND (prepared < total OR completed + failed = total OR ending IS NOT NULL))) IS TRUE"
)
ENDING_BATCH = (
    "(status IN ('finalizing', 'cancelling')"
    " OR (status = 'in_progress' AND completed + failed = total)"
    " OR (status IN ('validating', 'in_progress') AND ending IS NOT NULL)) IS TRUE"
)
EXPIRABLE_BATCH = "(status IN ('validating', 'in_progress') AND ending IS NULL) IS TRUE"


def upgrade() -> None:
    op.add_column("api_keys", sa.Column("max_priority", sa.Integer()))
    op.add_column("batches", sa.Column("priority", sa.Integer(), nullable=False, server_default="0"))
    columns = ["model_pk", sa.text("priority DESC"), "pk"]
    _partial_index("ix_jobs_suspects", "jobs", columns, "status = 'queued' AND crashes >= 2")
    _add_dispatchers()


def _add_dispatchers() -> None:
    key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "dispatchers",
        sa.Column("pk", key, nullable=False),
        sa.Column("scope", sa.String(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("suspect_id", sa.String()),
        sa.Column("suspect_slice", sa.Integer()),
        sa.PrimaryKeyConstraint("pk", name="pk_dispatchers"),
        sqlite_autoincrement=True,
    )

    op.add_column("batches", sa.Column("ending", sa.String()))
    op.add_column("batches", sa.Column("input_checksums", sa.LargeBinary()))
    op.add_column("batches", sa.Column("dispatcher_pk", key))
    op.add_column("batches", sa.Column("crashes", sa.Integer(), nullable=False, server_default="0"))
    op.add_column("batches", sa.Column("crashed_slice", sa.Integer()))
    op.add_column("batches", sa.Column("retry_at", sa.Double(), nullable=False, server_default="0"))
    in_turn = [sa.text("priority DESC"), "tenant", "pk"]
    _partial_index("ix_batches_due", "batches", ["scope", *in_turn], DUE_BATCH)
    _partial_index("ix_batches_ending", "batches", ["scope", *in_turn], ENDING_BATCH)
    _partial_index("ix_batches_expirable", "batches", ["scope", "expires_at"], EXPIRABLE_BATCH)
    _partial_index("ix_batches_held", "batches", ["dispatcher_pk"], "dispatcher_pk IS NOT NULL")

    op.add_column("jobs", sa.Column("body_bytes", sa.Integer()))
    op.add_column("jobs", sa.Column("dispatcher_pk", key))
    op.drop_index("ix_jobs_received", "jobs")
    _partial_index("ix_jobs_received", "jobs", in_turn, "status = 'received'")


def _partial_index(name: str, table: str, columns: Sequence[Any], condition: str) -> None:
    op.create_index(name, table, columns, sqlite_where=sa.text(condition), postgresql_where=sa.text(condition))
