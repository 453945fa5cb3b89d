"""Read how a sentence-transformers folder makes embeddings, and refuse what prefixq would compute differently."""

import json
from pathlib import Path
from typing import Any

from gguf import PoolingType

from prefixq_engine.errors import USE_A_DECODER, ModelError
from prefixq_engine.weights.convert_vocabulary import optional_json

MODULES = ("Transformer", "Pooling", "Normalize")
"""Embeddings are always scaled to length 1, so the last of these may be missing."""
MODES = {"mean": PoolingType.MEAN, "mean_tokens": PoolingType.MEAN, "lasttoken": PoolingType.LAST}


def read_pooling(folder: Path) -> PoolingType | None:
    """Returns None if the folder names no pooling. Raises ModelError for any step that would be left out."""
    path = folder / "modules.json"
    pooling = None
    for module in json.loads(path.read_text()) if path.exists() else []:
        name = module["type"].rpartition(".")[2]
        if not (module["type"].startswith("sentence_transformers.") and name in MODULES):
            raise _unsupported(folder, f"the module {module['type']}")
        if name == "Pooling":
            pooling = _pooling_type(folder, json.loads((folder / module["path"] / "config.json").read_text()))
    if pooling and optional_json(folder / "sentence_bert_config.json").get("do_lower_case"):
        raise _unsupported(folder, "do_lower_case")
    return pooling


def _pooling_type(folder: Path, config: dict[str, Any]) -> PoolingType:
    """Newer files name their modes in `pooling_mode`, and older ones have a flag for each."""
    flags = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    named = config.get("pooling_mode") or flags
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in MODES:
        raise _unsupported(folder, f"{' and '.join(modes) or 'unnamed'} pooling")
    pooling = MODES[modes[0]]
    if pooling == PoolingType.MEAN and not config.get("include_prompt", True):
        raise _unsupported(folder, "a mean that leaves out the instruction (include_prompt is false)")
    return pooling


def _unsupported(folder: Path, part: str) -> ModelError:
    return ModelError(f"{folder} has {part}, which is not supported; {USE_A_DECODER}")
