"""Where a model's chat templates come from: its GGUF file, or a file that the user gives."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefixq_engine.errors import ModelError
from prefixq_engine.text.chat.template import ChatTemplate
from prefixq_engine.text.tokenizers.fields import ARCHITECTURE

TEMPLATE = "tokenizer.chat_template"
"""The key of the default template. Those of named templates begin with it."""
LARGEST_TEMPLATE = 1 << 20
"""In bytes."""
GEMMA_3 = (
    "{{ bos_token }}"
    "{% set system = messages[:1] if messages[0].role == 'system' else [] %}"
    "{% for message in messages[system | length :] %}"
    "{% if message.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('After one system message, the user and the assistant must take turns.') }}"
    "{% endif %}"
    "<start_of_turn>{{ loop.cycle('user', 'model') }}\n"
    "{% if system and loop.first %}{{ system[0].content }}\n\n{% endif %}"
    "{{ message.content | trim }}<end_of_turn>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
"""It gives the prompts of Gemma 3's own template."""


@dataclass(frozen=True)
class TemplateSources:
    """A model's templates in Jinja. Both are empty if it has none."""

    plain: str
    with_tools: str
    """For a chat that has tools."""

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> "TemplateSources":
        tool_use = metadata.get(f"{TEMPLATE}.tool_use")
        plain = metadata.get(TEMPLATE) or tool_use or (GEMMA_3 if _is_ollamas_gemma_3(metadata) else "")
        return cls(plain, tool_use or plain)


def _is_ollamas_gemma_3(metadata: Mapping[str, Any]) -> bool:
    """Ollama keeps the template outside the file. Any other file without one is a base model's, and takes no chats."""
    is_ollamas = "tokenizer.ggml.add_space_prefix" not in metadata or "tokenizer.ggml.add_padding_token" in metadata
    is_gemma_3 = metadata.get(ARCHITECTURE, "gemma3") == "gemma3"  # A worker of 0.1 published no architecture.
    return is_ollamas and is_gemma_3 and "<start_of_turn>" in metadata["tokenizer.ggml.tokens"]


def read_template(path: Path) -> str:
    """Returns the source in the file that `--chat-template` names. Raises ModelError if it is no chat template."""
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(LARGEST_TEMPLATE + 1)
    except OSError as error:
        raise _refusal(path, f"cannot be read ({error.strerror})") from None
    if len(content) > LARGEST_TEMPLATE:
        raise _refusal(path, f"has more than {LARGEST_TEMPLATE:,} bytes")
    try:
        source = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise _refusal(path, "is not UTF-8 text") from None
    with suppress(ValueError, RecursionError):
        json.loads(source)
        raise _refusal(path, "is JSON")
    if syntax_error := ChatTemplate(source, {}).syntax_error():
        raise _refusal(path, f"is not Jinja ({syntax_error})")
    if "messages" not in source:
        raise _refusal(path, "never reads `messages`")
    return source


def _refusal(path: Path, cause: str) -> ModelError:
    return ModelError(f"--chat-template {path} {cause}; give a Jinja file, such as a model's chat_template.jinja")
