"""`prefixq plan`"""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from prefixq.cli import options
from prefixq.cli.failure import fail, reporting_failures
from prefixq.cli.groups import with_groups
from prefixq.cli.table_options import TableOptions
from prefixq.cli.terminal import print_notice, printable

if TYPE_CHECKING:
    from prefixq_engine.tokens import Tokens
    from prefixq_worker.dispatch.plan import Group, Plan

EXCERPT_CHARACTERS = 60


@with_groups
def plan(
    input_file: options.BatchFile,
    model: options.Model,
    table: TableOptions,
    storage: options.Storage,
    working: options.Working,
    as_json: options.AsJson = False,
    with_tokens: Annotated[bool, typer.Option("--tokens", help="Add each line's token ids to the JSON.")] = False,
) -> None:
    """Show a batch's prefix tree, the least that can be computed, and what breaks sharing. It loads no weights.

    It takes the options of `run`, so that one command line serves both.
    """
    from prefixq.batches.input import open_input
    from prefixq.batches.options import input_options
    from prefixq.store import several_prompts
    from prefixq_engine.text.chat.sources import read_template
    from prefixq_engine.weights.gguf_file import read_gguf
    from prefixq_engine.weights.source import resolve
    from prefixq_worker.dispatch.plan import make_plan
    from prefixq_worker.dispatch.prompter import Prompter
    from prefixq_worker.inference.model_info import context_of, published_metadata

    failed: dict[str, str] = {}
    token_ids: dict[str, Tokens | list[Tokens]] = {}
    with reporting_failures(), open_input(input_file, input_options(table.given()), print_notice) as source:
        template = read_template(working.chat_template) if working.chat_template else None
        file = read_gguf(resolve(model))
        prompter = Prompter(published_metadata(file, template), context_of(file, working.context_length))

        def prompts() -> "Iterator[tuple[str | None, Tokens]]":
            for line, request, tokens in prompter.read_file(source.file, failed):
                line_prompts = list(several_prompts.split(request, tokens))
                if with_tokens:
                    token_ids[line.custom_id] = line_prompts if len(line_prompts) > 1 else tokens
                salt = None if working.no_cache else request.salt("")
                for prompt in line_prompts:
                    yield salt, prompt

        result = make_plan(prompter.tokenizer, prompts(), prompter.chat_ending())
    if not result.requests:
        fail(f"no line can run: {next(iter(failed.values()))}")
    if as_json or with_tokens:
        report = asdict(result) | {"failed": failed}
        if with_tokens:
            report["tokens"] = token_ids
        typer.echo(json.dumps(report, default=lambda tokens: tokens.tolist()))
    else:
        typer.echo("\n".join(_describe(result, failed)))


def _describe(plan: "Plan", failed: dict[str, str]) -> Iterator[str]:
    share = 1 - plan.optimum_tokens / plan.prompt_tokens
    yield f"{plan.requests:,} requests, {plan.prompt_tokens:,} prompt tokens"
    yield f"Optimum: {plan.optimum_tokens:,} tokens. Sharing saves {share:.1%}."
    if plan.groups:
        yield f"\n{'requests':>9} {'tokens':>8} {'saved':>12}  largest groups"
        yield from _draw(plan.groups, plan.requests, "")
    yield ""
    for finding in plan.findings:
        yield f"{finding.advice}\n  For example: {_excerpt(finding.example)}"
    if plan.unshared_requests:
        yield f"{plan.unshared_requests:,} requests share nothing, since they have caching off or mean pooling."
    if plan.salts > 1:
        yield f"There are {plan.salts:,} values of cache_salt, and requests share only within one."
    if not plan.findings:
        yield "Little is repeated behind a difference, so reordering the prompts would not pay."
    if failed:
        custom_id, message = next(iter(failed.items()))
        yield f"{len(failed):,} lines would fail, such as {_excerpt(custom_id)}: {printable(message[:300])}"


def _draw(groups: "list[Group]", requests: int, indent: str) -> Iterator[str]:
    """Yields a line for each group and its subgroups. `requests` counts those under their parent."""
    rest = requests - sum(group.requests for group in groups)
    for group in groups:
        is_last = group is groups[-1] and not rest
        branch = "└─ " if is_last else "├─ "
        below = "   " if is_last else "│  "
        counts = f"{group.requests:>9,} {group.tokens:>8,} {group.saved_tokens:>12,}"
        yield f"{counts}  {indent}{branch}{_excerpt(group.text)}"
        yield from _draw(group.groups, group.requests, indent + below)
    if groups and rest:
        yield f"{rest:>9,} {'':>22} {indent}└─ in smaller groups, or alone"


def _excerpt(text: str) -> str:
    text = printable(text.replace("\n", "\\n"))
    if len(text) > EXCERPT_CHARACTERS:
        text = text[:EXCERPT_CHARACTERS] + "…"
    return f'"{text}"'
