"""Rows of the store as the API shows them. Files, batches and models follow OpenAI's published specification."""

from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

BATCH_MOMENTS = (
    "created_at",
    "in_progress_at",
    "expires_at",
    "finalizing_at",
    "completed_at",
    "failed_at",
    "expired_at",
    "cancelling_at",
    "cancelled_at",
)


def model_object(model: Any) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.created_at),
        "owned_by": "prefixq",
        "fingerprint": system_fingerprint(model.fingerprint),
        "context_length": model.context_length,
    }


def system_fingerprint(fingerprint: str) -> str:
    return f"fp_{fingerprint[:16]}"


def file_object(file: Any) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": int(file.created_at),
        "expires_at": _seconds(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def batch_object(batch: Any) -> Json:
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model_name,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "input_file_id": batch.input_file_id,
        "input_filename": batch.input_filename,
        "completion_window": batch.completion_window,
        "status": batch.status,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        **{moment: _seconds(getattr(batch, moment)) for moment in BATCH_MOMENTS},
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.prompt_tokens + batch.generated_tokens,
        },
        "answer_counts": {"cut_off": batch.cut_off_answers, "empty": batch.empty_answers},
        "reused_answers": batch.reused_answers,
        "restored_tokens": batch.restored_tokens,
        "optimum_tokens": batch.optimum_tokens,
        "metadata": batch.metadata,
    }


def job_object(job: Any) -> Json:
    return {
        **output_line(job),
        "object": "job",
        "status": "queued" if job.status in ("received", "held") else job.status,
        "url": job.url,
        "priority": job.priority,
        "created_at": int(job.created_at),
        "finished_at": _seconds(job.finished_at),
    }


def output_line(job: Any) -> Json:
    """A failed job has both: the error response that OpenAI would give, and the `error` that scripts look for."""
    response = job.status_code and {"status_code": job.status_code, "request_id": job.id, "body": job.response}
    return {"id": job.id, "custom_id": job.custom_id, "response": response, "error": job.error}


def page(data: Sequence[Json], *, has_more: bool) -> Json:
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return {"object": "list", "data": data, **ends, "has_more": has_more}


def _seconds(moment: float | None) -> int | None:
    return None if moment is None else int(moment)
