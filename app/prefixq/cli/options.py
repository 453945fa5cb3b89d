"""The options that commands share, in groups. Each is also a PREFIXQ_* variable."""

import os
import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from prefixq.batches.local import LocalSetup
    from prefixq.store.database import Database
    from prefixq.store.folder import Folder
    from prefixq.store.models import ModelInfo
    from prefixq_engine.settings import EngineSettings
    from prefixq_worker.inference.checkpoint_store import CheckpointSettings
    from prefixq_worker.inference.settings import WorkerSettings

DEFAULT_MAX_TOKENS = 1024
DEFAULT_LEASE_SECONDS = 60.0
DEFAULT_RETENTION = 30 * 86400.0
DEFAULT_BROKER = "redis://localhost:6379/0"
INPUT = "An OpenAI batch file or, with --prompt, a table or a folder of text files. - is standard input."
OUTPUT = "Its name decides its format: .csv, .tsv, .xlsx, .parquet, .json or .jsonl. Text may add .gz."
MODEL_SPELLINGS = "A .gguf file, owner/repo:Q4_K_M[@REVISION], or a safetensors repository or folder of Llama or Qwen3."

SIZE = re.compile(r"(?P<number>\d+(\.\d+)?) ?((?P<prefix>[kmgt])(?P<binary>i?))?(?P<bytes>b?)")
SIZE_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}
DURATION = re.compile(r"(?P<number>\d+(\.\d+)?) ?(?P<unit>[smhd]?)")
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Logs(StrEnum):
    text = "text"
    json = "json"


class DtypeName(StrEnum):
    auto = "auto"
    float32 = "float32"


def parse_size(text: str | int) -> int:
    """Returns the bytes of a size. KB, MB, GB and TB count in thousands; K and KiB and so on count in 1,024s."""
    size = SIZE.fullmatch(str(text).strip().lower())
    if size is None or not float(size["number"]):
        raise typer.BadParameter(f"{text!r} is not a size; write it like 512MiB or 4GB")
    base = 1000 if size["bytes"] and not size["binary"] else 1024
    power = SIZE_POWERS.get(size["prefix"], 0)
    return max(1, int(float(size["number"]) * base**power))


def parse_duration(text: str | float) -> float:
    """Returns the seconds of a duration. A number without a unit is in seconds."""
    duration = DURATION.fullmatch(str(text).strip().lower())
    if duration is None or not float(duration["number"]):
        raise typer.BadParameter(f"{text!r} is not a duration; write it like 90s, 12h or 30d")
    return float(duration["number"]) * UNIT_SECONDS[duration["unit"] or "s"]


def option(flag: str, meaning: str, **more: Any) -> Any:
    """Returns an option that also reads a variable: --data-dir reads PREFIXQ_DATA_DIR."""
    variable = "PREFIXQ_" + flag.removeprefix("--").upper().replace("-", "_")
    return typer.Option(flag, envvar=variable, help=meaning, **more)


def parse_device(text: str) -> str:
    from prefixq_engine.settings import device_names

    try:
        return ",".join(device_names(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def size_option(flag: str, meaning: str) -> Any:
    return option(flag, meaning, parser=parse_size, metavar="SIZE", show_default=False)


def duration_option(flag: str, meaning: str) -> Any:
    return option(flag, meaning, parser=parse_duration, metavar="DURATION", show_default=False)


AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BatchFile = Annotated[Path, typer.Argument(metavar="IN", help=INPUT)]
Model = Annotated[str, option("--model", MODEL_SPELLINGS)]
NamedModel = Annotated[str, option("--model", MODEL_SPELLINGS, metavar="[NAME=]MODEL")]
ChatTemplateFile = Annotated[
    Path | None, option("--chat-template", "A Jinja template that replaces the model's.", metavar="FILE")
]
BrokerUrl = Annotated[str, option("--broker-url", "Of Redis.")]
LogFormat = Annotated[Logs, option("--log-format", "json also has a line for each job and batch.")]
LeaseSeconds = Annotated[float, option("--lease-seconds", "A worker silent for so long loses its jobs.", min=1)]
Retention = Annotated[
    float, duration_option("--retention", "Files, and what has ended, are deleted after so long. [default: 30d]")
]


@dataclass(frozen=True)
class Storage:
    data_dir: Annotated[
        Path | None, option("--data-dir", "For files, the database and checkpoints. [default: ~/.local/share/prefixq]")
    ] = None
    database_url: Annotated[
        str | None, option("--database-url", "An SQLAlchemy URL. [default: SQLite in the data folder]")
    ] = None

    @property
    def folder(self) -> Path:
        if self.data_dir:
            return self.data_dir.expanduser()
        data_home = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
        return data_home.expanduser() / "prefixq"

    def open_database(self, *, migrate: bool = False, lease_seconds: float = DEFAULT_LEASE_SECONDS) -> "Database":
        """The default database is created and upgraded as needed. Any other must be up to date, unless `migrate`."""
        from prefixq.store.database import Database, StoreError, default_url

        try:
            if self.database_url is None:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"cannot use {self.folder} ({error.strerror}); choose another --data-dir") from None
        database = Database(self.database_url or default_url(self.folder), lease_seconds)
        if migrate or self.database_url is None:
            database.migrate()
        database.check_schema()
        return database


@dataclass(frozen=True)
class Files:
    files_url: Annotated[
        str | None, option("--files-url", "For uploads and results: a folder or fsspec URL. [default: the data folder]")
    ] = None

    def open(self, storage: Storage) -> "Folder":
        from prefixq.store.folder import open_folder

        return open_folder(self.files_url or str(storage.folder / "files"))


@dataclass(frozen=True)
class CheckpointPlace:
    checkpoint_url: Annotated[
        str | None, option("--checkpoint-url", "A folder or an fsspec URL. [default: in the data folder]")
    ] = None

    def url(self, storage: Storage) -> str:
        return self.checkpoint_url or str(storage.folder / "checkpoints")


@dataclass(frozen=True)
class Checkpointing(CheckpointPlace):
    checkpoint_size: Annotated[int, size_option("--checkpoint-size", "The store's budget. [default: 20GiB]")] = 20 << 30
    checkpoint_max_age: Annotated[
        float, duration_option("--checkpoint-max-age", "A checkpoint unused for so long goes. [default: 30d]")
    ] = 30 * 86400
    checkpoint_min_tokens: Annotated[
        int, option("--checkpoint-min-tokens", "What a checkpoint must save beyond the nearest one.", min=32)
    ] = 512
    no_checkpoints: Annotated[bool, option("--no-checkpoints", "Reuse prefixes in memory only.")] = False
    inexact_checkpoints: Annotated[
        bool, option("--inexact-checkpoints", "Also restore those of other numerics. Answers may then not repeat.")
    ] = False

    def checkpoint_settings(self, storage: Storage) -> "CheckpointSettings | None":
        from prefixq.store.folder import open_folder
        from prefixq_worker.inference.checkpoint_store import CheckpointSettings

        if self.no_checkpoints:
            return None
        open_folder(self.url(storage))  # Refuses an unknown protocol now.
        return CheckpointSettings(
            url=self.url(storage),
            budget=self.checkpoint_size,
            max_age=self.checkpoint_max_age,
            least_tokens=self.checkpoint_min_tokens,
            inexact=self.inexact_checkpoints,
        )


@dataclass(frozen=True)
class Compute:
    device: Annotated[
        str,
        option(
            "--device",
            "auto, cpu, cuda, or GPUs by number: cuda:0,1,2 splits the model over three. auto takes a GPU if it can.",
            parser=parse_device,
            metavar="DEVICE",
        ),
    ] = "auto"
    dtype: Annotated[DtypeName, option("--dtype", "float32 rounds less, but is slower and not repeatable.")] = (
        DtypeName.auto
    )
    threads: Annotated[int | None, option("--threads", "[default: the physical cores available]", min=1, max=1024)] = (
        None
    )
    cache_memory: Annotated[
        int | None,
        size_option("--cache-memory", "For cached and running prompts. [default: a quarter of the memory]"),
    ] = None
    no_cache: Annotated[bool, option("--no-cache", "Reuse nothing: compute every prompt whole.")] = False

    def engine_settings(self) -> "EngineSettings":
        from prefixq_engine.settings import EngineSettings

        return EngineSettings(
            self.cache_memory, self.threads, reuse=not self.no_cache, dtype=self.dtype.value, device=self.device
        )


@dataclass(frozen=True)
class Prompting:
    chat_template: ChatTemplateFile = None
    context_length: Annotated[
        int | None, option("--context-length", "Most tokens in a prompt and its answer. [default: the model's]", min=2)
    ] = None
    default_max_tokens: Annotated[
        int, option("--default-max-tokens", "For chat requests without max_tokens.", min=1, max=2**31 - 1)
    ] = DEFAULT_MAX_TOKENS

    def describe(self, model: str, *, named: bool = False) -> "tuple[Path, ModelInfo]":
        """Finds or fetches the model, without loading its weights. If `named`, it may be given as NAME=MODEL."""
        from prefixq_worker.inference.model_info import describe

        name = None
        if named and "=" in model and not Path(model).exists():
            name, model = model.split("=", 1)
        return describe(model, name, self.context_length, self.default_max_tokens, self.chat_template)


@dataclass(frozen=True)
class AnswerStore:
    answers_size: Annotated[
        int, size_option("--answers-size", "The budget of all tenants' stored answers. [default: 1GiB]")
    ] = 1 << 30
    answers_max_age: Annotated[
        float,
        duration_option("--answers-max-age", "A stored answer goes so long after it was computed. [default: 30d]"),
    ] = 30 * 86400


@dataclass(frozen=True)
class Working(AnswerStore, Checkpointing, Compute, Prompting):
    lease_seconds: LeaseSeconds = DEFAULT_LEASE_SECONDS
    stall_seconds: Annotated[float, option("--stall-seconds", "A step that takes longer ends the worker.", min=1)] = (
        1800
    )

    def settings(self, storage: Storage, log_format: Logs = Logs.text) -> "WorkerSettings":
        from prefixq.store.answers import AnswerLimits
        from prefixq_worker.inference.settings import WorkerSettings

        return WorkerSettings(
            engine=self.engine_settings(),
            checkpoints=self.checkpoint_settings(storage),
            lease_seconds=self.lease_seconds,
            stall_seconds=self.stall_seconds,
            json_logs=log_format == Logs.json,
            answers=AnswerLimits(budget=self.answers_size, max_age=self.answers_max_age),
        )

    def local_setup(self, model: str, storage: Storage) -> "LocalSetup":
        """Finds or fetches the model, and opens the database, for batches that run on this machine."""
        from prefixq.batches.local import LocalSetup

        settings = self.settings(storage)
        model_path, model_info = self.describe(model)
        return LocalSetup(
            data_dir=storage.folder,
            database=storage.open_database(migrate=True),
            contents=Files().open(storage),
            model_path=model_path,
            model=model_info,
            settings=settings,
        )
