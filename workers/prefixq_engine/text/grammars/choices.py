"""A list of choices as the tree of their tokens: what may come next, and each choice's probability among them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

END = -1
"""Follows each choice's last token. It stands for any of the model's end tokens."""


class Branch:
    """The choices that have their first `depth` tokens in common. Its children are made when they are first needed."""

    def __init__(self, choices: Sequence[Sequence[int]], members: Sequence[int] | None = None, depth: int = 0) -> None:
        """Takes distinct choices. Without `members`, which are indices of them, this is the root."""
        self._choices = choices
        self.members = range(len(choices)) if members is None else members
        self.depth = depth

    @property
    def tokens(self) -> Sequence[int]:
        """Those that lead here."""
        return self._choices[self.members[0]][: self.depth]

    @cached_property
    def children(self) -> dict[int, "Branch"]:
        """By the token that leads to each."""
        by_token = defaultdict(list)
        for index in self.members:
            choice = self._choices[index]
            by_token[choice[self.depth] if self.depth < len(choice) else END].append(index)
        return {token: Branch(self._choices, members, self.depth + 1) for token, members in by_token.items()}

    @property
    def is_parting(self) -> bool:
        """Whether choices part here, so that the model has to be asked."""
        return len(self.children) > 1

    def undecided(self) -> Iterator["Branch"]:
        """Those at or below this one that still have several choices, depth first."""
        pending = [self]
        while pending:
            branch = pending.pop()
            if len(branch.members) > 1:
                yield branch
                pending += branch.children.values()


class ChoiceMatcher:
    """Follows an answer down the tree. Its methods are named as those of llguidance's matcher."""

    def __init__(self, root: Branch) -> None:
        self.branch = root

    def consume_token(self, token: int) -> None:
        """Takes the token of one of the branch's children."""
        self.branch = self.branch.children[token]

    def is_stopped(self) -> bool:
        return self.branch.children.keys() == {END}


class ChoiceWeights:
    """Gathers the model's logits at each parting.

    A parting's probability is divided among its children as their tokens' are. A choice's probability is therefore that
    with which sampling at temperature 1 gives it, if only the choices are allowed.
    """

    def __init__(self, root: Branch, end_tokens: Collection[int]) -> None:
        self._root = root
        self._end_tokens = sorted(end_tokens)
        undecided = list(root.undecided())
        self.partings = [branch for branch in undecided if branch.is_parting]
        self.tokens = sum(branch.depth > 0 for branch in undecided)
        """The distinct tokens on the ways to the partings."""
        self._shares: dict[Branch, dict[int, float]] = {}
        """For each parting: the logprob of each child among the children."""

    def candidates(self, parting: Branch) -> list[int]:
        """The tokens whose logits `record` needs."""
        return [each for token in parting.children for each in self._tokens_of(token)]

    def record(self, parting: Branch, logits: Sequence[float]) -> None:
        """Takes those of its `candidates`. They replace any that it had."""
        by_token = dict(zip(self.candidates(parting), logits, strict=True))
        weights = {child: _log_sum([by_token[each] for each in self._tokens_of(child)]) for child in parting.children}
        total = _log_sum(list(weights.values()))
        self._shares[parting] = {child: weight - total for child, weight in weights.items()}

    def unrecorded(self) -> list[Branch]:
        return [parting for parting in self.partings if parting not in self._shares]

    def logprobs(self) -> list[float]:
        """Each choice's, in their order. All partings must be recorded."""
        logprobs = [0.0] * len(self._root.members)
        for parting in self.partings:
            for token, child in parting.children.items():
                for index in child.members:
                    logprobs[index] += self._shares[parting][token]
        return logprobs

    def _tokens_of(self, child: int) -> list[int]:
        return self._end_tokens if child == END else [child]


def _log_sum(logits: list[float]) -> float:
    """The logarithm of the sum of their exponentials, whatever their order."""
    largest = max(logits)
    return largest + math.log(math.fsum(math.exp(logit - largest) for logit in logits))
