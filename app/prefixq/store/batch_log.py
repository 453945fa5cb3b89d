"""The log's entries for the start and the end of a batch. `prefixq run` has its own report, and gets no sentence."""

from prefixq.logs import event
from prefixq.protocol.errors import quoted
from prefixq.store.columns import Record
from prefixq.store.models import SERVICE
from prefixq.times import duration


def log_start(batch: Record) -> None:
    sentence = _sentence(batch, f"started: {_requests(batch.total)} for {quoted(batch.model_name)}")
    event("batch started", sentence, batch=batch.id, requests=batch.total)


def log_refusal(batch: Record, requests: int) -> None:
    """For a batch whose file has not passed validation."""
    problem = batch.errors[0]
    place = f" in line {problem['line']:,}" if problem["line"] else ""
    sentence = _sentence(batch, f"failed: its file was refused ({problem['code']}{place})")
    event("batch refused", sentence, batch=batch.id, requests=requests)


def log_end(batch: Record) -> None:
    outcome = f"{batch.status} after {duration(batch.now - batch.created_at)}: "
    outcome += f"{batch.completed:,} of {_requests(batch.total)} succeeded, {batch.failed:,} failed"
    if batch.prompt_tokens:
        outcome += f"; {batch.cached_tokens / batch.prompt_tokens:.1%} of the prompt tokens were cached"
    if batch.errors:
        outcome += f" ({batch.errors[-1]['code']})"
    counts = {"completed": batch.completed, "failed": batch.failed}
    event("batch ended", _sentence(batch, outcome), batch=batch.id, status=batch.status, **counts)


def _sentence(batch: Record, what_happened: str) -> str | None:
    if batch.scope != SERVICE:
        return None
    name = f" ({quoted(batch.input_filename)})" if batch.input_filename else ""
    return f"{batch.id}{name} {what_happened}"


def _requests(count: int) -> str:
    return "1 request" if count == 1 else f"{count:,} requests"
