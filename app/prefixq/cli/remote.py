"""What the client commands share: where the server is, and how they end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefixq.cli.failure import INTERRUPTED, describe_os_error, fail, reporting_batch_errors
from prefixq.cli.options import OUTPUT, option
from prefixq.cli.terminal import print_notice, printable

if TYPE_CHECKING:
    from prefixq.batches.output import Layout
    from prefixq.batches.progress import Deliver
    from prefixq.client import Client

BatchId = Annotated[str, typer.Argument(metavar="BATCH", help="The id that `submit` printed.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until the batch has ended.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help=f"{OUTPUT} It implies --wait.")]


@dataclass(frozen=True)
class Server:
    url: Annotated[str, option("--url", "Of the API.")] = "http://127.0.0.1:8000"
    api_key: Annotated[str | None, option("--api-key", "From `prefixq keys create`.")] = None

    @contextmanager
    def client(self, *, when_interrupted: str = "") -> "Iterator[Client]":
        """Yields a client, and ends the command if the block fails or is interrupted, also by SIGTERM."""
        from prefixq.client import Client, ClientError

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with reporting_batch_errors():
                yield Client(self.url, self.api_key)
        except ClientError as error:
            fail(printable(str(error)))
        except BrokenPipeError:  # The reader, such as `head`, has had enough. Typer ends quietly.
            raise
        except OSError as error:
            fail(describe_os_error(error))
        except KeyboardInterrupt:
            print_notice(f"Interrupted. {when_interrupted}".strip())
            raise typer.Exit(INTERRUPTED) from None


def writer(layout: "Layout", output: Path, input_path: Path | None = None) -> "Deliver":
    """Returns what writes results to `output`. Raises a BatchError now if they could not be written there."""
    from prefixq.batches.tables.destination import Destination

    destination = Destination(output)
    destination.check(input_path)
    layout.check(destination)
    return partial(layout.write, destination)
