"""What a batch shares, and what keeps it from sharing more, from its tokens alone."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from prefixq_engine.analysis.repeats import LEAST_SHARED, Repeat, find_repeats
from prefixq_engine.cache.prompt_trie import Entry, PromptTrie
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens

BRANCHES = 5
DEPTH = 4
FINDINGS = 3
LEAST_TOKENS = 16
"""A shorter stretch between two forks is a chance match, and is shown as part of what follows it."""
LEAST_SAVING = 0.002
"""A group that saves less than this part of all prompt tokens is not shown."""
CAUSES = {
    "a timestamp": r"\d{4}-\d\d-\d\d|\d{1,2}:\d\d|\b1\d{9}(\d{3})?\b",
    "an id": r"[0-9a-f]{8}-[0-9a-f]{4}|\b(?=\w*\d)(?=\w*[a-z])\w{8,}",
    "a number": r"^\W*\d",
}


@dataclass(frozen=True)
class Group:
    """Prompts that have their first `prefix_tokens` in common."""

    requests: int
    prefix_tokens: int
    tokens: int
    """Those of them that the group above doesn't have."""
    text: str
    saved_tokens: int
    """By this stretch, and by all groups inside."""
    groups: "list[Group]"


@dataclass(frozen=True)
class Finding:
    """A place where prompts differ, and then go on alike, so that the text behind it is computed many times."""

    position: int
    cause: str
    example: str
    shared_tokens: int
    saved_tokens: int
    advice: str


@dataclass
class Plan:
    requests: int = 0
    prompt_tokens: int = 0
    optimum_tokens: int = 0
    groups: list[Group] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unshared_requests: int = 0
    """Those with `cache_prompt: false`."""
    salts: int = 0


def make_plan(tokenizer: Tokenizer, prompts: Iterable[tuple[str | None, Tokens]], chat_ending: Tokens) -> Plan:
    """Analyse a batch. Takes each prompt with its salt, which is None if it shares nothing."""
    plan = Plan()
    trie = PromptTrie()
    for salt, tokens in prompts:
        plan.requests += 1
        plan.prompt_tokens += len(tokens)
        if salt is None:
            plan.unshared_requests += 1
            plan.optimum_tokens += len(tokens)
        else:
            trie.add(salt, tokens)
    plan.optimum_tokens += trie.size

    saved: dict[Entry, int] = {}  # The tokens that sharing saves at each node and below it.
    for node in reversed(list(trie.entries())):
        saved[node] = len(node.tokens) * (node.passing - 1) + sum(saved[child] for child in node.children.values())

    def groups(nodes: Iterable[Entry], start: int, depth: int) -> list[Group]:
        if depth == 0:
            return []
        largest = sorted(_forks_below(nodes, start), key=lambda fork: -saved[fork[0]])[:BRANCHES]
        return [
            Group(
                requests=node.passing,
                prefix_tokens=stop,
                tokens=stop - start,
                text=_excerpt(tokenizer, node),
                saved_tokens=saved[node],
                groups=groups(node.children.values(), stop, depth - 1),
            )
            for node, stop in largest
            if saved[node] >= LEAST_SAVING * plan.prompt_tokens
        ]

    roots = [node for node in saved if node.parent is None]
    plan.salts = len(roots)
    plan.groups = groups(roots, 0, DEPTH)
    repeats = [repeat for repeat in find_repeats(trie, chat_ending) if not _is_part_of_a_value(tokenizer, repeat)]
    plan.findings = [_finding(tokenizer, repeat, plan.optimum_tokens) for repeat in repeats[:FINDINGS]]
    return plan


def _forks_below(nodes: Iterable[Entry], start: int) -> Iterator[tuple[Entry, int]]:
    """Yield the first shared nodes that end far enough beyond `start`, each with its end."""
    pending = [(node, start) for node in nodes]
    while pending:
        node, position = pending.pop()
        if node.passing <= 1:
            continue
        stop = position + len(node.tokens)
        if stop >= start + LEAST_TOKENS:
            yield node, stop
        else:
            pending += [(child, stop) for child in node.children.values()]


def _excerpt(tokenizer: Tokenizer, node: Entry) -> str:
    """Return the start of a node's text. A very short node is shown with what precedes it."""
    length = max(len(node.tokens), LEAST_TOKENS)
    return _text(tokenizer, node.prefix()[-length:][:60])


def _is_part_of_a_value(tokenizer: Tokenizer, repeat: Repeat) -> bool:
    """Return whether the shared text is short and mostly no letters, as the date in a timestamp is. It cannot move."""
    text = _text(tokenizer, repeat.example[repeat.rejoins : repeat.again])
    return repeat.shared < LEAST_SHARED and sum(map(str.isalpha, text)) < len(text) / 2


def _finding(tokenizer: Tokenizer, repeat: Repeat, optimum: int) -> Finding:
    # Prompts part inside a timestamp or an id, so the example starts at the beginning of that word.
    before = _text(tokenizer, repeat.example[max(0, repeat.position - 24) : repeat.position])
    varying = _text(tokenizer, repeat.example[repeat.position : repeat.rejoins + 3][:40])
    example = re.split(r"[^\w:.-]", before)[-1] + varying
    is_short = repeat.rejoins - repeat.position <= 40
    causes = [name for name, pattern in CAUSES.items() if is_short and re.search(pattern, example)]
    cause = causes[0] if causes else "text that varies"
    saving = min(max(repeat.saving, 0), optimum)
    advice = (
        f"The prompts differ at token {repeat.position:,} ({cause}), then share {repeat.shared:,} tokens: "
        f"move it to the end to save {min(saving / optimum, 0.99):.0%}."
    )
    if repeat.whole_saving - repeat.saving >= 0.05 * optimum:
        advice += (
            f" They differ again at token {repeat.again:,}. With all that they share first, and in one order, "
            f"you save {min(repeat.whole_saving / optimum, 0.99):.0%}."
        )
    return Finding(
        position=repeat.position,
        cause=cause,
        example=example,
        shared_tokens=repeat.shared,
        saved_tokens=round(saving),
        advice=advice,
    )


def _text(tokenizer: Tokenizer, tokens: Tokens) -> str:
    return b"".join(map(tokenizer.spelling, tokens.tolist())).decode(errors="replace")
