"""The keywords that say where and how a model runs."""

import os
from typing import TypedDict

from prefixq.batches.options import Asking


class Settings(TypedDict, total=False):
    """Each is the command's option of that name, with its PREFIXQ_* variable. Sizes and durations may be text."""

    url: str | None
    api_key: str | None
    completion_window: str
    data_dir: str | os.PathLike[str] | None
    database_url: str | None
    device: str
    dtype: str
    threads: int | None
    cache_memory: int | str | None
    no_cache: bool
    chat_template: str | os.PathLike[str] | None
    context_length: int | None
    default_max_tokens: int
    checkpoint_url: str | None
    checkpoint_size: int | str
    checkpoint_max_age: float | str
    checkpoint_min_tokens: int
    no_checkpoints: bool
    inexact_checkpoints: bool
    answers_size: int | str
    answers_max_age: float | str
    lease_seconds: float
    stall_seconds: float


class AskingAndSettings(Asking, Settings, total=False):
    pass
