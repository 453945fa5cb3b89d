"""A job's prompts as one array: the first, then each of the others without the beginning that they all share."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixq.protocol.requests import Options

Tokens = NDArray[np.int32]


def joined(prompts: Sequence[Tokens]) -> tuple[Tokens, dict[str, Any]]:
    """Return the array, and the fields of `Options` that `split` needs."""
    first, *others = prompts
    if not others:
        return first, {}
    shared = min(map(len, prompts))
    for prompt in others:
        differences = np.flatnonzero(prompt[:shared] != first[:shared])
        if len(differences):
            shared = int(differences[0])
    tokens = np.concatenate([first, *(prompt[shared:] for prompt in others)])
    return tokens, {"prompt_lengths": [len(prompt) for prompt in prompts], "shared_length": shared}


def split(options: Options, tokens: Tokens) -> Iterator[Tokens]:
    """Yield each whole prompt."""
    first_length, *other_lengths = options.prompt_lengths or [len(tokens)]
    yield tokens[:first_length]
    start = first_length
    for length in other_lengths:
        stop = start + length - options.shared_length
        yield np.concatenate([tokens[: options.shared_length], tokens[start:stop]])
        start = stop
