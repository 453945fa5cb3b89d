"""Stored answers, jobs that wait for an identical one, and a batch's count of reused answers."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

KEY = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("batches", sa.Column("reused_answers", sa.BigInteger(), nullable=False, server_default="0"))
    _add_answers()
    _add_duplicates()


def _add_answers() -> None:
    op.create_table(
        "answers",
        sa.Column("pk", KEY, nullable=False),
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("tenant", sa.String(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("bytes", sa.Integer(), nullable=False),
        sa.Column("least_max_tokens", sa.Integer(), nullable=False),
        sa.Column("prompt_tokens", sa.Integer(), nullable=False),
        sa.Column("cut_off_answers", sa.Integer(), nullable=False),
        sa.Column("empty_answers", sa.Integer(), nullable=False),
        sa.Column("response", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("pk", name="pk_answers"),
        sa.UniqueConstraint("key", name="uq_answers_key"),
    )
    op.create_index("ix_answers_age", "answers", ["created_at"])
    op.create_index("ix_answers_tenant", "answers", ["tenant", "created_at"])
    op.create_table(
        "answer_totals",
        sa.Column("tenant", sa.String(), nullable=False),
        sa.Column("answers", sa.BigInteger(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", name="pk_answer_totals"),
    )


def _add_duplicates() -> None:
    op.create_table(
        "first_jobs",
        sa.Column("job_pk", KEY, nullable=False, autoincrement=False),
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("job_pk", name="pk_first_jobs"),
    )
    op.create_index("ix_first_jobs_key", "first_jobs", ["key"])
    op.add_column("jobs", sa.Column("first_job_pk", KEY))
    waiting = sa.text("status = 'held' AND first_job_pk IS NOT NULL")
    op.create_index("ix_jobs_duplicates", "jobs", ["first_job_pk"], sqlite_where=waiting, postgresql_where=waiting)
