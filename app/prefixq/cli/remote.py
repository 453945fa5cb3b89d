"""What the client commands share: where the server is, and how they end."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefixq.cli.failure import fail
from prefixq.cli.options import OUTPUT, option

if TYPE_CHECKING:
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
        from prefixq.cli.report import printable
        from prefixq.client import Client, ClientError

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            yield Client(self.url, self.api_key)
        except ClientError as error:
            fail(printable(str(error)))
        except BrokenPipeError:  # As behind `head`.
            raise
        except OSError as error:
            fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        except KeyboardInterrupt:
            typer.echo(f"Interrupted. {when_interrupted}".strip(), err=True)
            raise typer.Exit(130) from None
