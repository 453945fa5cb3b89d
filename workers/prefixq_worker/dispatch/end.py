"""The task that ends a batch: give a result to each line that will not run, and then finalize."""

from sqlalchemy.exc import SQLAlchemyError

from prefixq.protocol.batch_file import Problem
from prefixq.store import batches, results
from prefixq.store.columns import Record
from prefixq.store.database import Database, StoreError
from prefixq.store.folder import Folder
from prefixq.store.results import Result
from prefixq_worker.dispatch.finalize import finalize
from prefixq_worker.dispatch.input_file import InputDamaged
from prefixq_worker.dispatch.lines import SLICE_LINES, UnreadLines
from prefixq_worker.dispatch.task import Task
from prefixq_worker.dispatch.validate import DAMAGED, GONE

UNREADABLE = Problem("file_unreadable", "The stored input file cannot be read. Upload it again.")


def end_batch(database: Database, contents: Folder, batch: Record, task: Task) -> None:
    """End a batch whose jobs have all ended, or that was cancelled, has expired or has failed.

    No state of its input file stops that. Raises what the folder raises if the result files cannot be written.
    """
    if batch.completed + batch.failed < batch.total:
        result = _result_of_open_lines(batch)
        _end_open_jobs(database, batch, result, task)
        if batch.prepared < batch.total:
            _end_unread_lines(database, contents, batch, result, task)
    finalize(database, contents, batch.pk, task)


def _result_of_open_lines(batch: Record) -> Result:
    if batch.status == "cancelling":
        return results.BATCH_CANCELLED
    return results.BATCH_EXPIRED if batch.ending == "expired" else results.BATCH_FAILED


def _end_open_jobs(database: Database, batch: Record, result: Result, task: Task) -> None:
    while True:
        with database.write() as connection:
            ended = results.end_open_jobs(connection, batch.pk, result, SLICE_LINES)
        if ended < SLICE_LINES:
            return
        task.pause()


def _end_unread_lines(database: Database, contents: Folder, batch: Record, result: Result, task: Task) -> None:
    try:
        UnreadLines(database, contents, batch, task).store(lambda _: result)
        return
    except (SQLAlchemyError, StoreError):
        raise
    except FileNotFoundError:
        problem = GONE
    except InputDamaged:
        problem = DAMAGED
    except Exception:  # Each kind of remote folder has errors of its own.
        problem = UNREADABLE
    with database.write() as connection:
        batches.give_up_unread(connection, batch.pk, problem.code, problem.message)
