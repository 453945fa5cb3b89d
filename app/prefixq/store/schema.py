"""The schema as it is today. Every change needs a new file in migrations/versions."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    Text,
    UniqueConstraint,
    false,
    func,
    literal_column,
    text,
)

from prefixq.store.columns import JsonText, Key

OPEN_JOB = ("received", "held", "queued", "running")
"""received: not yet tokenised. held: tokenised, and waiting for the rest of its batch or for an identical job."""
ENDED_JOB = ("completed", "failed", "cancelled", "expired")
OPEN_BATCH = ("validating", "in_progress", "finalizing", "cancelling")
ENDED_BATCH = ("completed", "failed", "cancelled", "expired")
DEFAULT_TENANT = "default"
"""Owns what is submitted while there is no API key."""

# The conditions of partial indexes. A query must spell one in the same way, or no planner uses its index.
# `IS TRUE` keeps a planner from taking one apart, and serving its parts from the index of statuses.
DUE_BATCH = (
    "(status IN ('validating', 'finalizing', 'cancelling')"
    " OR (status = 'in_progress' AND (prepared < total OR completed + failed = total OR ending IS NOT NULL))) IS TRUE"
)
"""It waits for a dispatcher, and not only for workers."""
ENDING_BATCH = (
    "(status IN ('finalizing', 'cancelling')"
    " OR (status = 'in_progress' AND completed + failed = total)"
    " OR (status IN ('validating', 'in_progress') AND ending IS NOT NULL)) IS TRUE"
)
"""It is due, and none of its lines is still to run."""
EXPIRABLE_BATCH = "(status IN ('validating', 'in_progress') AND ending IS NULL) IS TRUE"
IS_OPEN_BATCH = f"(status IN {OPEN_BATCH}) IS TRUE"
IS_ENDED_BATCH = f"(status IN {ENDED_BATCH}) IS TRUE"

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_name)s",
        "ck": "ck_%(table_name)s_%(constraint_name)s",
    }
)


def _where(condition: str) -> dict[str, Any]:
    return {"sqlite_where": text(condition), "postgresql_where": text(condition)}


def _tenant() -> Column[str]:
    return Column("tenant", String, nullable=False, server_default=DEFAULT_TENANT)


models = Table(
    "models",
    metadata,
    Column("pk", Key, primary_key=True),
    Column("name", String, nullable=False),
    Column("fingerprint", String, nullable=False),
    # Empty for the service. Each `prefixq run` has its own, so that it and a server leave each other's work alone.
    Column("scope", String, nullable=False),
    # Whether new jobs for this name go to this row. Queued jobs stay pinned to theirs.
    Column("current", Boolean, nullable=False),
    Column("context_length", Integer, nullable=False),
    Column("default_max_tokens", Integer, nullable=False),
    Column("tokenizer", LargeBinary, nullable=False),
    Column("created_at", Double, nullable=False),
    UniqueConstraint("name", "fingerprint", "scope"),
    sqlite_autoincrement=True,
)

files = Table(
    "files",
    metadata,
    Column("pk", Key, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("scope", String, nullable=False),
    Column("filename", JsonText, nullable=False),
    Column("purpose", String, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    # Deleting sets this to now. The content goes when no batch needs it; the row stays, as a paging cursor.
    Column("expires_at", Double),
    Column("purged", Boolean, nullable=False, default=False),
    _tenant(),
    Column("lines", BigInteger, nullable=False, server_default="0"),
    Index("ix_files_expiring", "expires_at", **_where("expires_at IS NOT NULL AND NOT purged")),
    sqlite_autoincrement=True,
)

batches = Table(
    "batches",
    metadata,
    Column("pk", Key, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("scope", String, nullable=False),
    Column("status", String, nullable=False),
    Column("endpoint", String),  # Null lets each line choose.
    Column("model_pk", Key, ForeignKey("models.pk")),
    Column("input_file_id", String, nullable=False),
    Column("output_file_id", String),
    Column("error_file_id", String),
    Column("completion_window", String),
    Column("output_lifetime", Integer),
    Column("metadata", JsonText),
    Column("errors", JsonText),
    Column("idempotency_key", String, unique=True),
    Column("request_hash", String),
    *(Column(name, Integer, nullable=False, default=0) for name in ("total", "prepared", "completed", "failed")),
    *(Column(f"{name}_tokens", BigInteger, nullable=False, default=0) for name in ("prompt", "cached", "generated")),
    Column("optimum_tokens", BigInteger),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    *(Column(f"{status}_at", Double) for status in OPEN_BATCH[1:] + ENDED_BATCH),
    Column("restored_tokens", BigInteger, nullable=False, server_default="0"),
    _tenant(),
    *(
        Column(name, BigInteger, nullable=False, server_default="0")
        for name in ("reasoning_tokens", "cut_off_answers", "empty_answers")
    ),
    Column("priority", Integer, nullable=False, server_default="0"),  # That of its jobs.
    Column("ending", String),  # "expired" or "failed", once it is to end before all its lines have run.
    Column("input_checksums", LargeBinary),  # Of the file as it was validated. Null in a batch of an older schema.
    Column("dispatcher_pk", Key),  # The dispatcher that holds it.
    Column("crashes", Integer, nullable=False, server_default="0"),  # Of dispatchers, since it last advanced.
    Column("crashed_slice", Integer),  # The slice in which the last of them died, if that ran alone.
    Column("retry_at", Double, nullable=False, server_default="0"),  # After an error, it is left alone until then.
    Column("reused_answers", BigInteger, nullable=False, server_default="0"),
    Column("failure_causes", JsonText),  # Its failed jobs, counted by `failures`.
    Column("webhook_due_at", Double),  # Set from its end until its webhook is delivered.
    Column("webhook_attempts", Integer, nullable=False, server_default="0"),
    CheckConstraint(f"status IN {OPEN_BATCH + ENDED_BATCH}", "status"),
    CheckConstraint("completed + failed <= prepared AND prepared <= total", "counts"),
    Index("ix_batches_status", "status", "scope"),
    Index("ix_batches_due", "scope", text("priority DESC"), "tenant", "pk", **_where(DUE_BATCH)),
    Index("ix_batches_ending", "scope", text("priority DESC"), "tenant", "pk", **_where(ENDING_BATCH)),
    Index("ix_batches_expirable", "scope", "expires_at", **_where(EXPIRABLE_BATCH)),
    Index("ix_batches_held", "dispatcher_pk", **_where("dispatcher_pk IS NOT NULL")),
    Index("ix_batches_open", "scope", "tenant", "pk", **_where(IS_OPEN_BATCH)),
    Index("ix_batches_ended", "scope", "tenant", "pk", **_where(IS_ENDED_BATCH)),
    Index("ix_batches_webhook", "webhook_due_at", **_where("webhook_due_at IS NOT NULL")),
    sqlite_autoincrement=True,
)

ENDED_AT = func.coalesce(*(batches.c[f"{status}_at"] for status in ENDED_BATCH))
"""When a batch ended, in whichever way."""

token_chunks = Table(
    "token_chunks",
    metadata,
    Column("batch_pk", Key, ForeignKey("batches.pk", ondelete="CASCADE"), primary_key=True),
    Column("digest", LargeBinary, primary_key=True),
    Column("tokens", LargeBinary, nullable=False),
)

leases = Table(
    "leases",
    metadata,
    Column("pk", Key, primary_key=True),
    Column("model_pk", Key, ForeignKey("models.pk"), nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("worker", String, nullable=False, server_default=""),
    Column("range_key", LargeBinary),  # The sort key of its latest claim.
    sqlite_autoincrement=True,  # A key that came back would let a stale worker through the fence.
)

dispatchers = Table(
    "dispatchers",
    metadata,
    Column("pk", Key, primary_key=True),
    Column("scope", String, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("suspect_id", String),  # The batch or job that it works on alone.
    Column("suspect_slice", Integer),  # Which of its slices, counted from 1.
    sqlite_autoincrement=True,
)

jobs = Table(
    "jobs",
    metadata,
    Column("pk", Key, primary_key=True),
    Column("id", String, nullable=False, unique=True),
    Column("batch_pk", Key, ForeignKey("batches.pk", ondelete="CASCADE")),
    Column("line", Integer),
    Column("custom_id", JsonText),
    Column("url", String, nullable=False),
    Column("model_pk", Key, ForeignKey("models.pk"), nullable=False),
    Column("priority", Integer, nullable=False, default=0),
    Column("status", String, nullable=False),
    Column("lease_pk", Key, ForeignKey("leases.pk")),
    Column("crashes", Integer, nullable=False, default=0),
    Column("result_number", Integer),  # Counts a batch's results in the order of their commits.
    Column("status_code", Integer),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("idempotency_key", String),
    Column("request_hash", String),
    Column("options", JsonText),
    Column("sort_key", LargeBinary),
    Column("chunks", LargeBinary),
    Column("tail", LargeBinary),
    Column("body", JsonText),  # Only while received. A batch's bodies stay in its file.
    Column("error", JsonText),
    Column("response", JsonText),
    _tenant(),
    Column("body_bytes", Integer),  # Null in a job that a process of an older version has stored.
    Column("dispatcher_pk", Key),  # While received: the dispatcher that holds it.
    Column("first_job_pk", Key),  # The identical job that it waits for, or has waited for.
    CheckConstraint(f"status IN {OPEN_JOB + ENDED_JOB}", "status"),
    CheckConstraint("(status = 'running') = (lease_pk IS NOT NULL)", "lease"),
    Index("ix_jobs_line", "batch_pk", "line", unique=True),
    Index("ix_jobs_result", "batch_pk", "result_number", **_where("result_number IS NOT NULL")),
    Index("ix_jobs_open", "batch_pk", "status", **_where("finished_at IS NULL")),
    Index("ix_jobs_alone", "tenant", "pk", **_where("batch_pk IS NULL")),
    Index("ix_jobs_received", text("priority DESC"), "tenant", "pk", **_where("status = 'received'")),
    Index("ix_jobs_retention", "finished_at", **_where("batch_pk IS NULL")),
    Index("ix_jobs_urgency", "model_pk", text("priority DESC"), "tenant", "pk", **_where("status = 'queued'")),
    Index("ix_jobs_neighbours", "model_pk", "priority", "sort_key", "pk", **_where("status = 'queued'")),
    Index("ix_jobs_suspects", "model_pk", text("priority DESC"), "pk", **_where("status = 'queued' AND crashes >= 2")),
    Index("ix_jobs_lease", "lease_pk", **_where("lease_pk IS NOT NULL")),
    Index("ix_jobs_duplicates", "first_job_pk", **_where("status = 'held' AND first_job_pk IS NOT NULL")),
    Index("ix_jobs_idempotency", "idempotency_key", unique=True, **_where("idempotency_key IS NOT NULL")),
    sqlite_autoincrement=True,
)

QUEUED = jobs.c.status == literal_column("'queued'")
"""A literal, because planners only use a partial index whose condition they can see."""
RECEIVED = jobs.c.status == literal_column("'received'")

installation = Table(
    "installation",
    metadata,
    Column("id", String, primary_key=True),
    Column("swept_at", Double),
    Column("has_webhook", Boolean, nullable=False, server_default=false()),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", String, primary_key=True),
    Column("digest", String, nullable=False, unique=True),
    Column("tenant", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("max_priority", Integer),  # Null allows any.
)

shares = Table(
    "shares",
    metadata,
    Column("model_pk", Key, ForeignKey("models.pk", ondelete="CASCADE"), primary_key=True),
    Column("tenant", String, primary_key=True),
    Column("served", BigInteger, nullable=False),
)

# Any process may end a job, and retention deletes it later, so the counts for metrics are kept here.
totals = Table(
    "totals",
    metadata,
    Column("model_pk", Key, ForeignKey("models.pk", ondelete="CASCADE"), primary_key=True),
    *(Column(name, BigInteger, nullable=False, server_default="0") for name in (*ENDED_JOB, "lost_leases")),
)

answers = Table(
    "answers",
    metadata,
    Column("pk", Key, primary_key=True),
    Column("key", LargeBinary, nullable=False, unique=True),  # A hash of all that decides the response.
    Column("tenant", String, nullable=False),
    Column("created_at", Double, nullable=False),
    *(
        Column(name, Integer, nullable=False)
        for name in ("bytes", "least_max_tokens", "prompt_tokens", "cut_off_answers", "empty_answers")
    ),
    Column("response", Text, nullable=False),  # As JSON.
    Index("ix_answers_age", "created_at"),
    Index("ix_answers_tenant", "tenant", "created_at"),
)

answer_totals = Table(
    "answer_totals",
    metadata,
    Column("tenant", String, primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in ("answers", "bytes")),
)

# The jobs that are to compute a stored answer. A row stays until its job has ended, and no duplicate waits for it.
first_jobs = Table(
    "first_jobs",
    metadata,
    Column("job_pk", Key, primary_key=True, autoincrement=False),
    Column("key", LargeBinary, nullable=False),
    Index("ix_first_jobs_key", "key"),
)

checkpoint_parts = Table(
    "checkpoint_parts",
    metadata,
    Column("store", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("parent", String, nullable=False),
    Column("start", Integer, nullable=False),
    Column("stop", Integer, nullable=False),
    Column("resumes", Boolean, nullable=False),
    Column("model", String, nullable=False),
    Column("bytes", BigInteger, nullable=False),
    # False while it is first written, and after it was found damaged.
    Column("ready", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("used_at", Double, nullable=False),
    Index("ix_checkpoint_parts_parent", "store", "parent", "resumes"),
    Index("ix_checkpoint_parts_used", "store", "used_at"),
)
