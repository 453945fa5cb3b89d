"""Write a Hugging Face tokenizer and chat template as GGUF metadata."""

import json
import re
from itertools import dropwhile
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from prefixq_engine.errors import ModelError
from prefixq_engine.text.tokenizers.splitting import DIGIT, GPT2_WORDS, SPLITTINGS
from prefixq_engine.text.tokenizers.tokenizer import APPENDED_TOKENS

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    """`config` is the model's config.json. Raises ModelError for a tokenizer that cannot be converted."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = optional_json(folder / "tokenizer_config.json")
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise ModelError(f"{folder}: a {model['type']} tokenizer is not converted; use a GGUF of this model")
    texts, types = _read_tokens(tokenizer, config["vocab_size"])
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    if model.get("byte_fallback"):
        for index, text in enumerate(texts):
            if BYTE_TOKEN.fullmatch(text):
                types[index] = TokenType.BYTE
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(texts, merges))
        writer.add_add_space_prefix(_prepends_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting_name(folder, tokenizer))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_token_list(texts)
    writer.add_token_types(types)
    _write_markers(writer, texts, settings, config | optional_json(folder / "generation_config.json"))
    writer.add_add_bos_token(_adds_bos(tokenizer, settings))
    if appended := _appended_ids(tokenizer, texts, settings, config):
        writer.add_array(APPENDED_TOKENS, appended)
    template = _chat_template(folder, settings)
    if template:
        writer.add_chat_template(template)


def _read_tokens(tokenizer: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    """The text and the type of each of the model's `size` tokens. Those that the tokenizer lacks are padding."""
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()}
    types = dict.fromkeys(texts, TokenType.NORMAL)
    for added in tokenizer.get("added_tokens", []):
        texts[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return (
        [texts.get(index, f"[PAD{index}]") for index in range(size)],
        [types.get(index, TokenType.UNUSED) for index in range(size)],
    )


def _scores(texts: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece merges by score, so a token scores the higher the earlier a merge makes it."""
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    return [-float(ranks.get(text, len(merges))) for text in texts]


def _write_markers(writer: gguf.GGUFWriter, texts: list[str], settings: dict[str, Any], config: dict[str, Any]) -> None:
    """GGUF has room for one BOS and three end tokens."""
    starts = _declared_ids("bos", texts, settings, config)
    if starts:
        writer.add_bos_token_id(starts[0])
    ends = _declared_ids("eos", texts, settings, config)
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in zip(adders, ends, strict=False):
        add(index)


def _declared_ids(role: str, texts: list[str], settings: dict[str, Any], config: dict[str, Any]) -> list[int]:
    """The token that the tokenizer's settings name for the role, then the ids that the config gives, each once."""
    token = settings.get(f"{role}_token")
    text = token["content"] if isinstance(token, dict) else token
    ids = [texts.index(text)] if text in texts else []
    configured = config.get(f"{role}_token_id")
    if isinstance(configured, list):
        ids += configured
    elif configured is not None:
        ids.append(configured)
    return list(dict.fromkeys(ids))


def _chat_template(folder: Path, settings: dict[str, Any]) -> str | list[dict[str, str]] | None:
    """The template, or a list of named ones."""
    path = folder / "chat_template.jinja"
    if path.exists():
        return path.read_text()
    return settings.get("chat_template")


def _splitting_name(folder: Path, tokenizer: dict[str, Any]) -> str:
    """The `tokenizer.ggml.pre` name of the family that cuts text into words as this tokenizer does."""
    patterns = []
    for step in _steps(tokenizer["pre_tokenizer"], "pretokenizers"):
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT)
        elif step["type"] == "Split" and step["behavior"] == "Isolated":
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            if step.get("use_regex", True):
                patterns.append(GPT2_WORDS)
        else:
            patterns.append(step["type"])  # No family has such a pattern, so none will match.
    whole_words = tokenizer["model"].get("ignore_merges", False)
    composes = any(step["type"] == "NFC" for step in _steps(tokenizer["normalizer"], "normalizers"))
    for name, splitting in SPLITTINGS.items():
        if (list(splitting.patterns), splitting.whole_words, splitting.composes) == (patterns, whole_words, composes):
            return name
    raise ModelError(f"{folder}: its tokenizer splits text in a way that is not converted; use a GGUF of this model")


def _prepends_space(tokenizer: dict[str, Any]) -> bool:
    steps = _steps(tokenizer["normalizer"], "normalizers") + _steps(tokenizer["pre_tokenizer"], "pretokenizers")
    return any(
        step["type"] == "Prepend" or (step["type"] == "Metaspace" and step.get("prepend_scheme") != "never")
        for step in steps
    )


def _adds_bos(tokenizer: dict[str, Any], settings: dict[str, Any]) -> bool:
    steps = _steps(tokenizer["post_processor"], "processors")
    templated = any(step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0] for step in steps)
    return bool(settings.get("add_bos_token", templated))


def _appended_ids(
    tokenizer: dict[str, Any], texts: list[str], settings: dict[str, Any], config: dict[str, Any]
) -> list[int]:
    """What the tokenizer puts behind a text. Its post-processor may name another token than its settings' EOS."""
    ids: list[int] = []
    for step in _steps(tokenizer["post_processor"], "processors"):
        if step["type"] == "TemplateProcessing":
            behind_text = list(dropwhile(lambda part: "Sequence" not in part, step["single"]))[1:]
            for part in behind_text:
                ids += step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
    if not settings.get("add_eos_token", bool(ids)):
        return []
    return ids or _declared_ids("eos", texts, settings, config)[:1]


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    """A stage of the tokenizer is absent, or one step, or a sequence of steps under `key`."""
    return [] if stage is None else stage.get(key, [stage])


def optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}
