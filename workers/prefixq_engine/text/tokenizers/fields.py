"""A GGUF's `tokenizer.ggml.*` fields, completed where a converter is known to leave them out or to misname them."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType

from prefixq_engine.errors import ModelError
from prefixq_engine.text.tokenizers.sentence_pieces import SPACE

ARCHITECTURE = "general.architecture"
PRE_BY_ARCHITECTURE = {"gpt-oss": "gpt-4o", "gptoss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}
"""Ollama's files of these architectures name no splitting."""
LLAMA_3_END_OF_TURN = 128009


def read_fields(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the metadata without the prefix `tokenizer.ggml.`. Raises ModelError if it has no vocabulary."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if not fields.get("tokens"):
        raise ModelError("the model file has no vocabulary (tokenizer.ggml.tokens); convert it again")
    if fields.get("pre") == "gemma4":  # Ollama's files call it SentencePiece.
        fields["model"] = "gemma4"
    if fields.get("model") == "llama":
        fields.setdefault("bos_token_id", 1)
        fields.setdefault("eos_token_id", 2)
        fields.setdefault("add_space_prefix", not _is_gemma(fields))
    if fields.get("model") in ("llama", "gemma4") and fields.get("token_type") and not fields.get("add_space_prefix"):
        fields["tokens"] = list(map(_as_in_text, fields["tokens"], fields["token_type"]))
    if fields.get("model") == "gpt2" and fields.get("pre", "") in ("", "default"):
        fields["pre"] = _implied_pre(fields) or fields.get("pre")
    return fields


def _as_in_text(token: str, kind: int) -> str:
    """Gemma's runs of spaces are user-defined tokens, which are found and printed as they are spelt."""
    return " " * len(token) if kind == TokenType.USER_DEFINED and not token.strip(SPACE) else token


def _is_gemma(fields: Mapping[str, Any]) -> bool:
    return fields.get(ARCHITECTURE, "").startswith("gemma") or "<start_of_turn>" in fields["tokens"]


def _implied_pre(fields: Mapping[str, Any]) -> str | None:
    tokens = fields["tokens"]
    if len(tokens) > LLAMA_3_END_OF_TURN and tokens[LLAMA_3_END_OF_TURN] == "<|eot_id|>":
        return "llama-bpe"
    return PRE_BY_ARCHITECTURE.get(fields.get(ARCHITECTURE, ""))
