"""A batch counts its thinking, and its answers that were cut off or empty. Earlier results are not counted."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    for name in ("reasoning_tokens", "cut_off_answers", "empty_answers"):
        op.add_column("batches", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
