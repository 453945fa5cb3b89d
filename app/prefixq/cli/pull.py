"""`prefixq pull`"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from prefixq.cli import options
from prefixq.cli.failure import reporting_failures
from prefixq.cli.terminal import print_notice, printable

if TYPE_CHECKING:
    from prefixq_engine.state.kinds import StateKind
    from prefixq_engine.weights.gguf_file import GGUFFile

SAMPLING_PREFIX = "general.sampling."
CPU_KEY_BYTES = 2
"""Of one number of the keys and values, with the default --dtype."""


def pull(
    model: Annotated[str, typer.Argument(help=options.MODEL_SPELLINGS)], chat_template: options.ChatTemplateFile = None
) -> None:
    """Download or update a model, check it, say what it is, and print the path of its GGUF file."""
    from prefixq_engine.models.outline import check_loadable
    from prefixq_engine.weights.gguf_file import read_gguf
    from prefixq_engine.weights.source import update
    from prefixq_worker.inference.model_info import describe

    with reporting_failures(), update(model) as path:
        file = read_gguf(path)
        kinds = check_loadable(file)
        _, info = describe(str(path), None, None, options.DEFAULT_MAX_TOKENS, chat_template)
        findings = [
            ("architecture", file.architecture),
            ("state", _state(kinds)),
            ("context", f"{info.context_length:,} tokens"),
            *_memory(file, kinds),
            *_chat(info.tokenizer, chat_template),
            *_sampling(file.metadata),
        ]
    for name, finding in findings:
        print_notice(f"{name:<14}{printable(finding)}")
    typer.echo(path)


def _state(kinds: "Sequence[StateKind]") -> str:
    def name(kind: "StateKind") -> str:
        if kind.window:
            return f"window of {kind.window:,} tokens"
        return "recurrent" if kind.rolls else "full attention"

    layers = Counter(map(name, kinds))
    return ", ".join(f"{kind} in {count} layer{'s' if count > 1 else ''}" for kind, count in layers.items())


def _memory(file: "GGUFFile", kinds: "Sequence[StateKind]") -> Iterator[tuple[str, str]]:
    """Too little memory is no error here: the model may be meant for a GPU, or for another machine."""
    from prefixq_engine.machine import format_bytes, memory_bytes
    from prefixq_engine.state.kinds import total_needs
    from prefixq_engine.weights.sizes import float32_bytes, quantised_bytes

    weights = quantised_bytes(file)
    yield "memory", f"{format_bytes(weights)} for the weights on a CPU ({format_bytes(float32_bytes(file))} in float32)"
    needs = total_needs(kinds, CPU_KEY_BYTES)
    cache = f"{format_bytes(needs.token_bytes)} for each token"
    if needs.rolling_bytes:
        cache += f", and {format_bytes(needs.reach * needs.rolling_bytes)} for each sequence"
    yield "cache", cache
    if weights > memory_bytes():
        yield "warning", f"there are only {format_bytes(memory_bytes())} of memory here, so this CPU cannot load it"


def _chat(metadata: Mapping[str, Any], template_file: Path | None) -> Iterator[tuple[str, str]]:
    """Takes `ModelInfo.tokenizer`."""
    from prefixq.store.models import EMBEDS_ONLY
    from prefixq_engine.text.chat.harmony import Harmony
    from prefixq_engine.text.chat.sources import TEMPLATE, TemplateSources
    from prefixq_engine.text.chat.thinking import SPELT_END, SPELT_START, Markers
    from prefixq_engine.text.chat.tool_calls import call_format
    from prefixq_engine.text.tokenizers.tokenizer import Tokenizer

    if metadata.get(EMBEDS_ONLY):
        yield "output", "embeddings only"
        return
    templates = TemplateSources.of(metadata)
    if template_file:
        yield "template", str(template_file)
    elif metadata.get(TEMPLATE) or metadata.get(f"{TEMPLATE}.tool_use"):
        yield "template", "the file's"
    else:
        yield "template", "built in" if templates.plain else "none; chats need --chat-template"

    tokenizer = Tokenizer(metadata)
    markers = Markers.of(tokenizer)
    if Harmony.of(tokenizer):
        yield "thinking", "in Harmony's analysis channel"
    elif markers:
        start, end = (tokenizer.spelling(token).decode() for token in (markers.start, markers.end))
        yield "thinking", f"between {start} and {end}"
    elif SPELT_START in templates.plain and SPELT_END in templates.plain:
        yield "thinking", f"up to the text {SPELT_END}, where the template opens the block"
    else:
        yield "thinking", "none"

    style = call_format(templates.with_tools)
    yield "tool format", style.value if style else "none that is supported"


def _sampling(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    advice = [
        f"{key.removeprefix(SAMPLING_PREFIX)} {format(value, 'g') if isinstance(value, float) else value}"
        for key, value in metadata.items()
        if key.startswith(SAMPLING_PREFIX)
    ]
    if advice:
        yield "sampling", f"the file suggests {', '.join(advice)}; only what a request sets is applied"
