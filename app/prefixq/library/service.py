"""`run`, `load`, and the `Service` that answers them, on this machine or through a server."""

import difflib
import os
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TypeVar, Unpack, cast, overload

from sqlalchemy.exc import OperationalError

from prefixq.batches import remote
from prefixq.batches.answers.columns import answered_table
from prefixq.batches.errors import BatchError, OptionError, RunError
from prefixq.batches.input import BatchInput, table_as_batch
from prefixq.batches.local import LoadedModel, loaded_model
from prefixq.batches.options import Asking, input_options
from prefixq.batches.output import Layout
from prefixq.batches.progress import Deliver, OnNotice, OnProgress, Outcome
from prefixq.cli.keywords import NAMES, parse_keywords
from prefixq.client import Client, ClientError
from prefixq.library.bar import progress_bar
from prefixq.library.rows import open_rows
from prefixq.library.settings import AskingAndSettings, Settings
from prefixq.protocol.objects import Json
from prefixq.store.database import StoreError
from prefixq_engine.errors import ModelError

__all__ = ["BatchError", "Service", "load", "run"]

PathLike = str | os.PathLike[str]
Dicts = list[dict[str, Any]]
RowsT = TypeVar("RowsT")


class Service:
    """A model on this machine, or a server. Use it in a `with` block, or call `close`. It runs one table at a time."""

    def __init__(self, model: PathLike | None, settings: Settings) -> None:
        """It loads nothing yet. `load` and `run` make one."""
        _refuse_unknown(settings, Settings.__annotations__)
        self.last_batch: Json | None = None
        """The last call's batch as the API shows it, with `usage` and `reused_answers`. None if no row ran."""
        self._storage, self._working = parse_keywords({key: value for key, value in settings.items() if key in NAMES})
        self._window = settings.get("completion_window", remote.DEFAULT_WINDOW)
        self._model = None if model is None else os.fspath(model)
        self._client: Client | None = None
        self._loaded: LoadedModel | None = None
        self._resources = ExitStack()
        self._lock = threading.Lock()
        self._closed = False
        names_a_file = self._model is not None and os.path.exists(self._model)
        url = settings.get("url") or (None if names_a_file else os.environ.get("PREFIXQ_URL"))
        if url:
            if settings.get("chat_template"):
                raise OptionError("a server uses its own template; leave out chat_template=, or url=")
            with _as_batch_errors():
                self._client = Client(url, settings.get("api_key") or os.environ.get("PREFIXQ_API_KEY"))
            return
        self._model = self._model or os.environ.get("PREFIXQ_MODEL")
        if not self._model:
            raise OptionError("give model= for a model on this machine, or url= for a server")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Unloads the model. It is safe to repeat."""
        self._closed = True
        self._resources.close()

    @overload
    def run(self, rows: PathLike, *, progress: bool | None = None, **asking: Unpack[Asking]) -> Dicts: ...
    @overload
    def run(self, rows: RowsT, *, progress: bool | None = None, **asking: Unpack[Asking]) -> RowsT: ...
    def run(self, rows: Any, *, progress: bool | None = None, **asking: Unpack[Asking]) -> Any:
        """Returns the rows with their answers, as `prefixq.run` does."""
        return self._answer(rows, progress, asking)

    def _answer(self, rows: Any, progress: bool | None, asking: Asking) -> Any:
        _refuse_unknown(asking, Asking.__annotations__)
        if self._closed:
            raise RunError("this service is closed; call prefixq.load again")
        if asking.get("prompt") is None:
            raise OptionError("give prompt='text with {column}'")
        options = input_options(asking, self._model if self._client else None)
        if isinstance(rows, list | tuple) and not rows:
            return []

        notices: list[str] = []
        answered: list[Any] = []
        added_names: list[str] = []
        with (
            self._lock,
            _as_batch_errors(),
            open_rows(rows, options, notices.append) as given,
            table_as_batch("rows.jsonl", given.table, options, notices.append) as source,
        ):
            layout = Layout.of(source)

            def deliver(results: Iterable[Json]) -> None:
                with answered_table(given.table, layout.questionnaire, layout.join(results)) as extended:
                    answered.append(given.rebuild(extended))
                    added_names.extend(extended.added_names)

            self.last_batch = None
            if source.endpoint is None:
                deliver([])
            else:
                with progress_bar(progress) as bar:
                    outcome = self._run_batch(source, deliver, bar.show, notices.append)
                    bar.finish(outcome)
                self.last_batch = outcome.batch
                notices += _warnings_of(outcome, error_column=added_names[-1])
        for notice in notices:
            warnings.warn(notice, stacklevel=3)
        return answered[0]

    def _run_batch(self, source: BatchInput, deliver: Deliver, show: OnProgress, on_notice: OnNotice) -> Outcome:
        if self._client is None:
            return self._loaded_model().run(source, deliver, show)
        folder = self._storage.folder
        submission = remote.submit(self._client, source, folder, completion_window=self._window, on_notice=on_notice)
        return submission.finish(deliver, show)

    def _loaded_model(self) -> LoadedModel:
        if self._loaded is None:
            setup = self._working.local_setup(str(self._model), self._storage)
            self._loaded = self._resources.enter_context(loaded_model(setup))
        return self._loaded

    def _load_now(self) -> None:
        if self._client is None:
            with _as_batch_errors():
                self._loaded_model().wait_until_ready()


def load(model: PathLike | None = None, **settings: Unpack[Settings]) -> Service:
    """Loads a model, and keeps it and its cached prefixes between calls of the service's `run`.

        with prefixq.load("model.gguf") as service:
            labelled = service.run(rows, prompt="Is this urgent? {text}", choices=["yes", "no"])

    `model` and the settings are as for `run`. Raises BatchError if the model cannot be loaded.
    """
    with ExitStack() as unless_loaded:
        service = unless_loaded.enter_context(Service(model, settings))
        service._load_now()
        unless_loaded.pop_all()
    return service


@overload
def run(
    rows: PathLike, model: PathLike | None = None, *, progress: bool | None = None, **options: Unpack[AskingAndSettings]
) -> Dicts: ...
@overload
def run(
    rows: RowsT, model: PathLike | None = None, *, progress: bool | None = None, **options: Unpack[AskingAndSettings]
) -> RowsT: ...
def run(
    rows: Any, model: PathLike | None = None, *, progress: bool | None = None, **options: Unpack[AskingAndSettings]
) -> Any:
    """Asks a model about each row, and returns new rows of the same kind with the answers in further columns.

        labelled = prefixq.run(rows, model="model.gguf", prompt="Is this urgent? {text}", choices=["yes", "no"])

    `rows` is a list of dicts, a pandas or Polars frame, or an Arrow table. A file's or a folder's path gives a list of
    dicts. `model` is a .gguf file or a Hugging Face repository or, with `url=`, the name of a server's model. A
    progress bar is shown on a terminal and in a notebook, unless `progress` says otherwise.

    The other keywords are the options of `prefixq run` and `prefixq submit`, and the PREFIXQ_* variables hold:

        prompt, system           Templates in which {column} stands for the row's cell.
        choices                  The only answers allowed.
        probabilities            Adds `confidence`, and a column `p_CHOICE` for each choice.
        calibrate                Removes each choice's bias over the rows first.
        schema                   A JSON schema or a pydantic model. Each property becomes a column.
        ask                      {name: question}. Each follows the prompt, and gets a column.
        questions                {name: {"question": …, "choices": … or "schema": …}}
        body                     Options of each request, such as {"max_tokens": 64}.
        truncate                 Cuts the cells of a row that is too long for the context.
        fresh                    Computes every answer, where otherwise stored ones are reused.

    A row that fails has the cause in its `error` column, and a warning counts such rows. Raises BatchError if the table
    cannot run at all. After an interruption, the same call computes only what is missing.
    """
    _refuse_unknown(options, AskingAndSettings.__annotations__)
    settings = {key: value for key, value in options.items() if key in Settings.__annotations__}
    asking = {key: value for key, value in options.items() if key not in settings}
    with Service(model, cast(Settings, settings)) as service:
        return service._answer(rows, progress, cast(Asking, asking))


def _refuse_unknown(keywords: Mapping[str, object], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            similar = difflib.get_close_matches(name, known, n=1)
            advice = f"did you mean {similar[0]!r}?" if similar else "options of the requests go into body={…}"
            raise TypeError(f"unexpected keyword {name!r}; {advice}")


def _warnings_of(outcome: Outcome, error_column: str) -> Iterator[str]:
    if outcome.failed:
        example = outcome.first_failures[0]["error"]["message"]
        yield f"{outcome.failed:,} of the requests failed, and column {error_column!r} says why. The first: {example}"
    if cut_off := outcome.batch["answer_counts"]["cut_off"]:
        yield f"{cut_off:,} of the answers were cut off by max_tokens or the context."


@contextmanager
def _as_batch_errors() -> Iterator[None]:
    """Gives a caller one class to catch."""
    try:
        yield
    except (ModelError, StoreError, ClientError) as error:
        raise RunError(str(error)) from error
    except OperationalError as error:
        raise RunError(f"the database failed ({error.orig}); finished answers are kept") from error
