"""A key may cap its requests' priority, and suspects have an index. Existing keys have no cap."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("api_keys", sa.Column("max_priority", sa.Integer()))
    op.add_column("batches", sa.Column("priority", sa.Integer(), nullable=False, server_default="0"))
    suspects = sa.text("status = 'queued' AND crashes >= 2")
    columns = ["model_pk", sa.text("priority DESC"), "pk"]
    op.create_index("ix_jobs_suspects", "jobs", columns, sqlite_where=suspects, postgresql_where=suspects)
