"""A list of choices as the tree of their tokens: what may come next, and each choice's probability among them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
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

    def walk(self, is_followed: Callable[["Branch"], bool]) -> Iterator["Branch"]:
        """Yields this branch and those below it, depth first, as far as they are followed."""
        pending = [self]
        while pending:
            branch = pending.pop()
            if is_followed(branch):
                yield branch
                pending += (child for token, child in branch.children.items() if token != END)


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
    """Gathers the model's logprobs at the branches that decide the choices' probabilities.

    By default those are the partings, and each one's probability is divided among its children as their tokens' are. A
    choice's probability is then that with which sampling at temperature 1 gives it, if only the choices are allowed.

    With `by_mean`, a choice's weight is the geometric mean of the probabilities of all its tokens.
    """

    def __init__(self, root: Branch, end_tokens: Collection[int], *, by_mean: bool = False) -> None:
        self._root = root
        self._end_tokens = sorted(end_tokens)
        self._by_mean = by_mean
        if by_mean:
            passed = self.deciding = list(root.walk(lambda branch: branch.children.keys() != {END}))
        else:
            passed = list(root.walk(lambda branch: len(branch.members) > 1))
            self.deciding = [branch for branch in passed if branch.is_parting]
        self.tokens = sum(branch.depth > 0 for branch in passed)
        """The distinct tokens on the ways to the deciding branches."""
        self._logprobs: dict[Branch, dict[int, float]] = {}
        """For each of those that is recorded: the logprob of each child."""

    def candidates(self, branch: Branch) -> list[int]:
        """The tokens whose logprobs `record` needs. There are none where nothing is decided."""
        if not (self._by_mean or branch.is_parting):
            return []
        return [each for token in branch.children for each in self._tokens_of(token)]

    def record(self, branch: Branch, logprobs: Sequence[float]) -> None:
        """Takes those of its `candidates`. They replace any that it had."""
        by_token = dict(zip(self.candidates(branch), logprobs, strict=True))
        weights = {child: _log_sum([by_token[each] for each in self._tokens_of(child)]) for child in branch.children}
        total = 0.0 if self._by_mean else _log_sum(list(weights.values()))
        self._logprobs[branch] = {child: weight - total for child, weight in weights.items()}

    def unrecorded(self) -> list[Branch]:
        return [branch for branch in self.deciding if branch not in self._logprobs]

    def logprobs(self) -> list[float]:
        """Each choice's among them, in their order. All deciding branches must be recorded."""
        terms: list[list[float]] = [[] for _ in self._root.members]
        for branch in self.deciding:
            for token, child in branch.children.items():
                for index in child.members:
                    terms[index].append(self._logprobs[branch][token])
        if not self._by_mean:
            return [math.fsum(own) for own in terms]
        means = [math.fsum(own) / len(own) for own in terms]
        total = _log_sum(means)
        return [mean - total for mean in means]

    def _tokens_of(self, child: int) -> list[int]:
        return self._end_tokens if child == END else [child]


def _log_sum(logits: list[float]) -> float:
    """The logarithm of the sum of their exponentials, whatever their order."""
    largest = max(logits)
    return largest + math.log(math.fsum(math.exp(logit - largest) for logit in logits))
