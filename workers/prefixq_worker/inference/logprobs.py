"""Logprobs in the two shapes that OpenAI has for them."""

import codecs
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from prefixq_engine.request import Completion, TokenLogprobs
from prefixq_engine.text.tokenizer import Tokenizer

Json = dict[str, Any]


def of_chat(tokenizer: Tokenizer, completion: Completion) -> Json:
    """Like the content, they begin after the thinking block."""

    def entry(token: int, logprob: float) -> Json:
        return {"token": _text(tokenizer, token), "logprob": logprob, "bytes": list(tokenizer.spelling(token))}

    content = [
        entry(token, logprobs.chosen) | {"top_logprobs": [entry(*other) for other in logprobs.top]}
        for token, logprobs in zip(completion.tokens, completion.logprobs, strict=True)
    ]
    return {"content": content[completion.reasoning_tokens :], "refusal": None}


def of_completion(tokenizer: Tokenizer, completion: Completion, prompt: Sequence[int], echoed: str) -> Json:
    """`prompt` is empty unless it is echoed. Nothing predicts its first token, which therefore has nulls."""
    tokens = [*prompt, *completion.tokens]
    first: list[TokenLogprobs | None] = [None] if prompt else []
    entries = [*first, *completion.prompt_logprobs, *completion.logprobs]
    # What encoding put before the text, a BOS or a space, takes no room in it.
    *in_prompt, length = _offsets(map(tokenizer.spelling, prompt))
    in_answer = _offsets(map(tokenizer.visible, completion.tokens))[:-1]
    return {
        "tokens": [_text(tokenizer, token) for token in tokens],
        "token_logprobs": [entry and entry.chosen for entry in entries],
        "top_logprobs": [
            entry and {_text(tokenizer, other): value for other, value in [*entry.top, (token, entry.chosen)]}
            for token, entry in zip(tokens, entries, strict=True)
        ],
        "text_offset": [max(0, at - length + len(echoed)) for at in in_prompt] + [len(echoed) + at for at in in_answer],
    }


def _offsets(pieces: Iterable[bytes]) -> list[int]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [0, *accumulate(len(decoder.decode(piece)) for piece in pieces)]


def _text(tokenizer: Tokenizer, token: int) -> str:
    """Parts of characters are escaped, so that two such tokens never look alike."""
    return tokenizer.spelling(token).decode(errors="backslashreplace")
