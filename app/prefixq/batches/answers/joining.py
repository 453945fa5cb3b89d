"""Finds each row's results among those of a batch that was just made of the same rows."""

from collections.abc import Iterable

from prefixq.batches.answers.columns import RowResults
from prefixq.batches.errors import TableError
from prefixq.batches.row_requests import AskedRow
from prefixq.protocol.errors import RequestError, quoted
from prefixq.protocol.objects import Json


class InOrder:
    """Hands out output lines that come in input order. Requests that have not ended have none."""

    def __init__(self, results: Iterable[Json]) -> None:
        self._remaining = iter(results)
        self._next = next(self._remaining, None)

    def take(self, custom_id: str) -> Json | None:
        """Must be asked for all of the batch's ids, in their order."""
        result = self._next
        if result is None or result["custom_id"] != custom_id:
            return None
        self._next = next(self._remaining, None)
        return result

    def check_all_taken(self) -> None:
        """Raises TableError if a line fitted no row."""
        if self._next is not None:
            message = f"No row has the id {quoted(self._next['custom_id'])} in its place."
            raise TableError(f"{message} Give the table as it was submitted, with the same --id-column.")


def in_order(rows: Iterable[AskedRow], results: Iterable[Json]) -> RowResults:
    """Raises TableError if a result fits no row."""
    ordered = InOrder(results)
    for row in rows:
        if row.problem:
            yield [not_run(request.custom_id, row.problem) for request in row.requests]
        else:
            yield [ordered.take(request.custom_id) for request in row.requests]
    ordered.check_all_taken()


def not_run(custom_id: str, problem: RequestError) -> Json:
    """Returns the output line of a request that never became a job."""
    error = {"code": problem.code, "message": str(problem)}
    return {"id": None, "custom_id": custom_id, "response": None, "error": error}
