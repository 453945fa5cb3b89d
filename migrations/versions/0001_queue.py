"""The queue: models, files, batches, jobs, their tokens, and leases."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": sa.text(condition), "postgresql_where": sa.text(condition)}


def upgrade() -> None:
    op.create_table(
        "files",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("scope", sa.String(), nullable=False),
        sa.Column("filename", sa.Text(), nullable=False),
        sa.Column("purpose", sa.String(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("purged", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("pk", name="pk_files"),
        sa.UniqueConstraint("id", name="uq_files_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_files_expiring", "files", ["expires_at"], **where("expires_at IS NOT NULL AND NOT purged"))
    op.create_table(
        "models",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("fingerprint", sa.String(), nullable=False),
        sa.Column("scope", sa.String(), nullable=False),
        sa.Column("current", sa.Boolean(), nullable=False),
        sa.Column("context_length", sa.Integer(), nullable=False),
        sa.Column("default_max_tokens", sa.Integer(), nullable=False),
        sa.Column("tokenizer", sa.LargeBinary(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("pk", name="pk_models"),
        sa.UniqueConstraint("name", "fingerprint", "scope", name="uq_models_name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "batches",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("scope", sa.String(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("endpoint", sa.String()),
        sa.Column("model_pk", KEY),
        sa.Column("input_file_id", sa.String(), nullable=False),
        sa.Column("output_file_id", sa.String()),
        sa.Column("error_file_id", sa.String()),
        sa.Column("completion_window", sa.String()),
        sa.Column("output_lifetime", sa.Integer()),
        sa.Column("metadata", sa.Text()),
        sa.Column("errors", sa.Text()),
        sa.Column("idempotency_key", sa.String()),
        sa.Column("request_hash", sa.String()),
        sa.Column("total", sa.Integer(), nullable=False),
        sa.Column("prepared", sa.Integer(), nullable=False),
        sa.Column("completed", sa.Integer(), nullable=False),
        sa.Column("failed", sa.Integer(), nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger(), nullable=False),
        sa.Column("cached_tokens", sa.BigInteger(), nullable=False),
        sa.Column("generated_tokens", sa.BigInteger(), nullable=False),
        sa.Column("optimum_tokens", sa.BigInteger()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double()),
        sa.Column("in_progress_at", sa.Double()),
        sa.Column("finalizing_at", sa.Double()),
        sa.Column("cancelling_at", sa.Double()),
        sa.Column("completed_at", sa.Double()),
        sa.Column("failed_at", sa.Double()),
        sa.Column("cancelled_at", sa.Double()),
        sa.Column("expired_at", sa.Double()),
        sa.CheckConstraint(
            "status IN ('validating', 'in_progress', 'finalizing', 'cancelling', "
            "'completed', 'failed', 'cancelled', 'expired')",
            name="ck_batches_status",
        ),
        sa.CheckConstraint("completed + failed <= prepared AND prepared <= total", name="ck_batches_counts"),
        sa.ForeignKeyConstraint(["model_pk"], ["models.pk"], name="fk_batches_model_pk"),
        sa.PrimaryKeyConstraint("pk", name="pk_batches"),
        sa.UniqueConstraint("id", name="uq_batches_id"),
        sa.UniqueConstraint("idempotency_key", name="uq_batches_idempotency_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_batches_status", "batches", ["status", "scope"])
    op.create_table(
        "leases",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("model_pk", KEY, nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["model_pk"], ["models.pk"], name="fk_leases_model_pk"),
        sa.PrimaryKeyConstraint("pk", name="pk_leases"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "jobs",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("batch_pk", KEY),
        sa.Column("line", sa.Integer()),
        sa.Column("custom_id", sa.Text()),
        sa.Column("url", sa.String(), nullable=False),
        sa.Column("model_pk", KEY, nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("status", sa.String(), nullable=False),
        sa.Column("lease_pk", KEY),
        sa.Column("crashes", sa.Integer(), nullable=False),
        sa.Column("result_number", sa.Integer()),
        sa.Column("status_code", sa.Integer()),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.Column("idempotency_key", sa.String()),
        sa.Column("request_hash", sa.String()),
        sa.Column("options", sa.Text()),
        sa.Column("sort_key", sa.LargeBinary()),
        sa.Column("chunks", sa.LargeBinary()),
        sa.Column("tail", sa.LargeBinary()),
        sa.Column("body", sa.Text()),
        sa.Column("error", sa.Text()),
        sa.Column("response", sa.Text()),
        sa.CheckConstraint("(status = 'running') = (lease_pk IS NOT NULL)", name="ck_jobs_lease"),
        sa.CheckConstraint(
            "status IN ('received', 'held', 'queued', 'running', 'completed', 'failed', 'cancelled', 'expired')",
            name="ck_jobs_status",
        ),
        sa.ForeignKeyConstraint(["batch_pk"], ["batches.pk"], name="fk_jobs_batch_pk", ondelete="CASCADE"),
        sa.ForeignKeyConstraint(["lease_pk"], ["leases.pk"], name="fk_jobs_lease_pk"),
        sa.ForeignKeyConstraint(["model_pk"], ["models.pk"], name="fk_jobs_model_pk"),
        sa.PrimaryKeyConstraint("pk", name="pk_jobs"),
        sa.UniqueConstraint("id", name="uq_jobs_id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_jobs_alone", "jobs", ["pk"], **where("batch_pk IS NULL"))
    op.create_index(
        "ix_jobs_idempotency", "jobs", ["idempotency_key"], unique=True, **where("idempotency_key IS NOT NULL")
    )
    op.create_index("ix_jobs_lease", "jobs", ["lease_pk"], **where("lease_pk IS NOT NULL"))
    op.create_index("ix_jobs_line", "jobs", ["batch_pk", "line"], unique=True)
    op.create_index(
        "ix_jobs_neighbours", "jobs", ["model_pk", "priority", "sort_key", "pk"], **where("status = 'queued'")
    )
    op.create_index("ix_jobs_open", "jobs", ["batch_pk", "status"], **where("finished_at IS NULL"))
    op.create_index("ix_jobs_result", "jobs", ["batch_pk", "result_number"], **where("result_number IS NOT NULL"))
    op.create_index(
        "ix_jobs_urgency", "jobs", ["model_pk", sa.text("priority DESC"), "pk"], **where("status = 'queued'")
    )
    op.create_table(
        "token_chunks",
        sa.Column("batch_pk", KEY, nullable=False),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("tokens", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["batch_pk"], ["batches.pk"], name="fk_token_chunks_batch_pk", ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("batch_pk", "digest", name="pk_token_chunks"),
    )
