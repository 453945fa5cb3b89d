"""The log of every process. It names jobs and batches by their ids and files, and never holds a prompt or an answer."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import TextIO

_EVENTS = logging.getLogger("prefixq.events")


def event(message: str, sentence: str | None = None, **fields: object) -> None:
    """A step in the life of a job or a batch. The JSON log has it with its fields, and the text log its `sentence`."""
    if sentence and _EVENTS.disabled:
        logging.getLogger("prefixq").info("%s", sentence)
    _EVENTS.info(message, extra={"fields": fields})


def configure_logs(as_json: bool = False) -> None:
    handler = _StandardError()
    handler.setFormatter(_Json() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in ("prefixq", "prefixq_worker", "prefixq_engine"):
        logging.getLogger(package).setLevel(logging.INFO)
    _EVENTS.disabled = not as_json


class _StandardError(logging.StreamHandler[TextIO]):
    """Writes to whatever `sys.stderr` is at the time. A progress bar replaces it, to keep lines out of the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        entry |= {name: value for name, value in getattr(record, "fields", {}).items() if value is not None}
        return json.dumps(entry | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {}))
