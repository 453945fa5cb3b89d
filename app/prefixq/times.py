"""Ages and estimates, as the commands and the status page show them."""

from typing import Any

UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def ago(seconds: float) -> str:
    """Returns an age in its largest whole unit, such as "3 h ago"."""
    return f"{duration(seconds, units=1)} ago"


def duration(seconds: float, units: int = 2) -> str:
    """Returns a length of time in so many of its largest units, such as "3 h 20 min"."""
    left = max(0, int(seconds))
    parts: list[str] = []
    for unit, length in UNITS:
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count} {unit}")
    return " ".join(parts[:units]) or "0 s"


def seconds_left(batch: dict[str, Any], now: float) -> int | None:
    """Estimates from a batch object's rate so far, which includes any wait behind others. None if it has no rate."""
    counts = batch["request_counts"]
    if batch["status"] != "in_progress" or not counts["completed"]:
        return None
    remaining = counts["total"] - counts["completed"] - counts["failed"]
    elapsed = max(0, now - batch["in_progress_at"])
    seconds: float = remaining * elapsed / counts["completed"]
    return round(seconds)
