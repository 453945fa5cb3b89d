"""Tenants and their keys, fair shares, what is known of workers, and totals for metrics."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def of_model(table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["model_pk"], ["models.pk"], name=f"fk_{table}_model_pk", ondelete="CASCADE")


def upgrade() -> None:
    for table in ("files", "batches", "jobs"):
        op.add_column(table, sa.Column("tenant", sa.String(), nullable=False, server_default="default"))
    op.add_column("files", sa.Column("lines", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("leases", sa.Column("worker", sa.String(), nullable=False, server_default=""))
    op.add_column("leases", sa.Column("range_key", sa.LargeBinary()))
    op.add_column("installation", sa.Column("swept_at", sa.Double()))

    op.drop_index("ix_jobs_urgency")
    urgency = ["model_pk", sa.text("priority DESC"), "tenant", "pk"]
    op.create_index("ix_jobs_urgency", "jobs", urgency, **where("status = 'queued'"))  # type: ignore[arg-type]
    op.drop_index("ix_jobs_alone")
    op.create_index("ix_jobs_alone", "jobs", ["tenant", "pk"], **where("batch_pk IS NULL"))
    op.create_index("ix_jobs_received", "jobs", [sa.text("priority DESC"), "pk"], **where("status = 'received'"))
    op.create_index("ix_jobs_retention", "jobs", ["finished_at"], **where("batch_pk IS NULL"))

    op.create_table(
        "api_keys",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("digest", sa.String(), nullable=False),
        sa.Column("tenant", sa.String(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_api_keys"),
        sa.UniqueConstraint("digest", name="uq_api_keys_digest"),
    )
    op.create_table(
        "shares",
        sa.Column("model_pk", KEY, nullable=False),
        sa.Column("tenant", sa.String(), nullable=False),
        sa.Column("served", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("model_pk", "tenant", name="pk_shares"),
        of_model("shares"),
    )
    totals = ("completed", "failed", "cancelled", "expired", "lost_leases")
    op.create_table(
        "totals",
        sa.Column("model_pk", KEY, nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False, server_default="0") for name in totals),
        sa.PrimaryKeyConstraint("model_pk", name="pk_totals"),
        of_model("totals"),
    )
    op.execute("INSERT INTO totals (model_pk) SELECT pk FROM models")
