"""The index of checkpoints, and a batch's count of restored tokens."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    installation = op.create_table(
        "installation",
        sa.Column("id", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_installation"),
    )
    op.bulk_insert(installation, [{"id": secrets.token_hex(8)}])
    op.create_table(
        "checkpoint_parts",
        sa.Column("store", sa.String(), nullable=False),
        sa.Column("key", sa.String(), nullable=False),
        sa.Column("parent", sa.String(), nullable=False),
        sa.Column("start", sa.Integer(), nullable=False),
        sa.Column("stop", sa.Integer(), nullable=False),
        sa.Column("resumes", sa.Boolean(), nullable=False),
        sa.Column("model", sa.String(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.Column("ready", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("used_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("store", "key", name="pk_checkpoint_parts"),
    )
    op.create_index("ix_checkpoint_parts_parent", "checkpoint_parts", ["store", "parent", "resumes"])
    op.create_index("ix_checkpoint_parts_used", "checkpoint_parts", ["store", "used_at"])
    op.add_column("batches", sa.Column("restored_tokens", sa.BigInteger(), nullable=False, server_default="0"))
