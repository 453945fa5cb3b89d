"""One answer's logit bias, and its repetition, presence and frequency penalties."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.request import Sampling
from prefixq_engine.tokens import Tokens

TOKEN, BIAS, REPETITION, AMOUNT = range(4)
"""The columns of a table of penalties. float32 holds any token exactly."""


class Penalties:
    def __init__(self, sampling: Sampling, prompt: Tokens) -> None:
        self._sampling = sampling
        self._counts: Counter[int] = Counter()
        """Of the answer's tokens."""
        repeats = sampling.repetition_penalty != 1
        self._follows_answer = repeats or bool(sampling.presence_penalty or sampling.frequency_penalty)
        self.table: NDArray[np.float32] | None = None
        """A line for each token whose logit changes, sorted by token. None if no logit ever does.

        A logit gets the bias, then is lowered by the factor for repetition, and then gets the amount.
        """
        if self._follows_answer or sampling.logit_bias:
            seen = prompt if repeats else prompt[:0]
            biased = np.array(list(sampling.logit_bias), np.int32)
            tokens = np.union1d(seen, biased)
            self.table = np.zeros((len(tokens), 4), np.float32)
            self.table[:, TOKEN] = tokens
            self.table[tokens.searchsorted(biased), BIAS] = list(sampling.logit_bias.values())
            self.table[:, REPETITION] = np.where(np.isin(tokens, seen), sampling.repetition_penalty, 1)

    def count(self, token: int) -> None:
        """Call for each token of the answer."""
        if self.table is None or not self._follows_answer:
            return
        sampling = self._sampling
        self._counts[token] += 1
        line = int(self.table[:, TOKEN].searchsorted(np.float32(token)))
        if line == len(self.table) or self.table[line, TOKEN] != token:
            new = np.array([[token, 0, 1, 0]], np.float32)
            self.table = np.concatenate([self.table[:line], new, self.table[line:]])
        self.table[line, REPETITION] = sampling.repetition_penalty
        self.table[line, AMOUNT] = -sampling.presence_penalty - sampling.frequency_penalty * self._counts[token]
