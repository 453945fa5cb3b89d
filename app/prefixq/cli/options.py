"""The options that commands share. Each is also a PREFIXQ_* variable."""

import os
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from prefixq_worker.embedded import EmbeddedSettings

DEFAULT_MAX_TOKENS = 1024
DEFAULT_LEASE_SECONDS = 60.0


class DeviceName(StrEnum):
    auto = "auto"
    cpu = "cpu"


class DtypeName(StrEnum):
    auto = "auto"
    float32 = "float32"


def parse_size(text: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if size is None or not float(size[1]):
        raise typer.BadParameter(f"{text!r} is not a size; write it like 512MiB or 4GB")
    base = 1000 if size[4] and not size[3] else 1024
    return max(1, int(float(size[1]) * base ** " kmgt".index(size[2] or " ")))


def option(flag: str, meaning: str, **more: Any) -> Any:
    return typer.Option(flag, envvar=f"PREFIXQ_{flag[2:].upper().replace('-', '_')}", help=meaning, **more)


MODEL_SPELLINGS = "A .gguf file, owner/repo:Q4_K_M, or a safetensors repository or folder of the Llama architecture."

DataDir = Annotated[
    Path | None, option("--data-dir", "Holds files and the database. [default: ~/.local/share/prefixq]")
]
DatabaseUrl = Annotated[str | None, option("--database-url", "An SQLAlchemy URL. [default: SQLite in the data folder]")]
LeaseSeconds = Annotated[float, option("--lease-seconds", "A worker silent for so long loses its jobs.", min=1)]
Device = Annotated[DeviceName, option("--device", "Where the model runs. Only the CPU is supported.")]
Dtype = Annotated[DtypeName, option("--dtype", "Of all arithmetic and state. On the CPU, auto is float32.")]
Threads = Annotated[int | None, option("--threads", "[default: the physical cores available]", min=1, max=1024)]
ContextLength = Annotated[
    int | None, option("--context-length", "Most tokens in a prompt and its answer. [default: the model's]", min=2)
]
CacheMemory = Annotated[
    int | None,
    option(
        "--cache-memory",
        "Memory for cached and running prompts, such as 512MiB. [default: a quarter of what the weights leave]",
        parser=parse_size,
        metavar="SIZE",
    ),
]
NoCache = Annotated[bool, option("--no-cache", "Reuse nothing: compute every prompt whole.")]
DefaultMaxTokens = Annotated[
    int, option("--default-max-tokens", "For chat requests without max_tokens.", min=1, max=2**31 - 1)
]


def embedded_settings(
    data_dir: Path | None,
    database_url: str | None,
    lease_seconds: float,
    threads: int | None,
    cache_memory: int | None,
    no_cache: bool,
) -> "EmbeddedSettings":
    from prefixq_engine.settings import EngineSettings
    from prefixq_worker.embedded import EmbeddedSettings

    data_dir = data_dir or Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share") / "prefixq"
    engine = EngineSettings(cache_memory, threads, reuse=not no_cache)
    return EmbeddedSettings(data_dir.expanduser(), database_url, lease_seconds, engine)
