"""Write a Hugging Face tokenizer and chat template as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from prefixq_engine.errors import ModelError
from prefixq_engine.text.tokenizers.splitting import DIGIT, GPT2_WORDS, SPLITTINGS


def write_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = _optional_json(folder / "tokenizer_config.json")
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise ModelError(f"{folder}: a {model['type']} tokenizer is not converted; use a GGUF of this model")
    entries = {index: (text, TokenType.NORMAL) for text, index in model["vocab"].items()}
    for added in tokenizer.get("added_tokens", []):
        entries[added["id"]] = (added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    rows = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(config["vocab_size"])]
    texts, types = [text for text, _ in rows], [kind for _, kind in rows]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]

    if model.get("byte_fallback"):
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        types = [TokenType.BYTE if re.fullmatch(r"<0x[0-9A-F]{2}>", text) else kind for text, kind in rows]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in texts])
        writer.add_add_space_prefix(_prepends_space(tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting_name(folder, tokenizer))
        writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_token_list(texts)
    writer.add_token_types(types)
    _write_markers(writer, texts, settings, config | _optional_json(folder / "generation_config.json"))
    writer.add_add_bos_token(_adds_bos(tokenizer, settings))

    template_file = folder / "chat_template.jinja"
    template = template_file.read_text() if template_file.exists() else settings.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    if template:
        writer.add_chat_template(template)


def _write_markers(writer: gguf.GGUFWriter, texts: list[str], settings: dict[str, Any], config: dict[str, Any]) -> None:
    def declared(role: str) -> list[int]:
        token, ids = settings.get(f"{role}_token"), config.get(f"{role}_token_id")
        text = token["content"] if isinstance(token, dict) else token
        named = [texts.index(text)] if text in texts else []
        return list(dict.fromkeys(named + (ids if isinstance(ids, list) else [] if ids is None else [ids])))

    for index in declared("bos")[:1]:
        writer.add_bos_token_id(index)
    ends = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, index in zip(ends, declared("eos"), strict=False):
        add(index)


def _splitting_name(folder: Path, tokenizer: dict[str, Any]) -> str:
    patterns = []
    for step in _steps(tokenizer["pre_tokenizer"], "pretokenizers"):
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT)
        elif step["type"] == "Split" and step["behavior"] == "Isolated":
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
        else:
            patterns.append(step["type"])
    whole_words = tokenizer["model"].get("ignore_merges", False)
    for name, splitting in SPLITTINGS.items():
        if list(splitting.patterns) == patterns and splitting.whole_words == whole_words:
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


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if stage is None else stage.get(key, [stage])


def _optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}
