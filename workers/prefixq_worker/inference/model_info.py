"""Find a model and describe it, without loading its weights."""

import hashlib
from pathlib import Path
from typing import Any

from prefixq.store.models import EMBEDS_ONLY, POOLING, ModelInfo
from prefixq_engine.errors import ModelError
from prefixq_engine.machine import cache_folder
from prefixq_engine.models.registry import check_supported, declared_pooling, has_output_layer
from prefixq_engine.text.chat.sources import TEMPLATE, read_template
from prefixq_engine.text.tokenizers.fields import ARCHITECTURE
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.weights.fingerprint import fingerprint
from prefixq_engine.weights.gguf_file import GGUFFile, read_gguf
from prefixq_engine.weights.source import default_name, resolve


def describe(
    spelling: str,
    name: str | None,
    context_length: int | None,
    default_max_tokens: int,
    chat_template: Path | None = None,
) -> tuple[Path, ModelInfo]:
    """Return the file that `--model` names, and what its worker publishes. Raises ModelError if it cannot run.

    The template in the file `chat_template` replaces the model's, and is then a part of its fingerprint.
    """
    template = read_template(chat_template) if chat_template else None  # Before a download, which may take long.
    path = resolve(spelling)
    file = read_gguf(path)
    check_supported(file)
    tokenizer = published_metadata(file, template)
    Tokenizer(tokenizer)  # Refuses an unsupported one now, before any job depends on it.
    return path, ModelInfo(
        name=name or default_name(spelling),
        context_length=context_of(file, context_length),
        fingerprint=_fingerprint(file, template),
        default_max_tokens=default_max_tokens,
        tokenizer=tokenizer,
    )


def _fingerprint(file: GGUFFile, template: str | None) -> str:
    """Queued jobs, resumed runs and stored answers go by it, so none of them passes from one template to another."""
    of_file = fingerprint(file.paths, cache_folder())
    if template is None:
        return of_file
    return hashlib.sha256(f"{of_file}\n{template}".encode()).hexdigest()


def published_metadata(file: GGUFFile, template: str | None = None) -> dict[str, Any]:
    """Return the file's `ModelInfo.tokenizer`. A `template` replaces all of the file's, named ones too."""
    metadata = {key: value for key, value in file.metadata.items() if key.startswith(("tokenizer.", ARCHITECTURE))}
    if template is not None:
        metadata = {key: value for key, value in metadata.items() if not key.startswith(TEMPLATE)}
        metadata[TEMPLATE] = template
    if pooling := declared_pooling(file):
        metadata[POOLING] = pooling.value
    if not has_output_layer(file):
        metadata[EMBEDS_ONLY] = True
    return metadata


def context_of(file: GGUFFile, wanted: int | None) -> int:
    """Return the wanted context length, or else the trained one. Raises ModelError if the model has less."""
    trained = int(file.require("context_length"))
    if wanted and wanted > trained:
        raise ModelError(
            f"--context-length is {wanted:,}, but {file.paths[0].name} supports {trained:,} tokens at most"
        )
    return wanted or trained
