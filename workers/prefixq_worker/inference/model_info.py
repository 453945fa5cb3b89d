"""Find a model and describe it, without loading its weights."""

from pathlib import Path

from prefixq.store.models import ModelInfo
from prefixq_engine.errors import ModelError
from prefixq_engine.machine import cache_folder
from prefixq_engine.models.registry import check_supported
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.weights.fingerprint import fingerprint
from prefixq_engine.weights.gguf_file import GGUFFile, read_gguf
from prefixq_engine.weights.source import default_name, resolve


def describe(
    spelling: str, name: str | None, context_length: int | None, default_max_tokens: int
) -> tuple[Path, ModelInfo]:
    path = resolve(spelling)
    file = read_gguf(path)
    check_supported(file)
    tokenizer = {key: value for key, value in file.metadata.items() if key.startswith("tokenizer.")}
    Tokenizer(tokenizer)  # Refuses an unsupported one now, before any job depends on it.
    context_length = context_of(file, context_length)
    identity = fingerprint(file.paths, cache_folder())
    name = name or default_name(spelling)
    return path, ModelInfo(name, identity, context_length, default_max_tokens, tokenizer)


def context_of(file: GGUFFile, wanted: int | None) -> int:
    trained = int(file.require("context_length"))
    if wanted and wanted > trained:
        raise ModelError(
            f"--context-length is {wanted:,}, but {file.paths[0].name} supports {trained:,} tokens at most"
        )
    return wanted or trained
