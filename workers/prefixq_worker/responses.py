"""The engine's completion as OpenAI's response body."""

import codecs
import time
from typing import Any

from prefixq.protocol.objects import system_fingerprint
from prefixq.protocol.requests import CHAT
from prefixq.store.claims import ClaimedJob
from prefixq.store.columns import Record
from prefixq.store.results import Result
from prefixq_engine.request import Completion, Request
from prefixq_engine.text.tokenizer import Tokenizer

Json = dict[str, Any]


def completed(model: Record, tokenizer: Tokenizer, job: ClaimedJob, request: Request, completion: Completion) -> Result:
    chat = job.url == CHAT
    choice: Json = {"index": 0, "finish_reason": completion.finish_reason, "logprobs": None}
    if chat:
        content = completion.text.removeprefix(" ") if tokenizer.space_prefix else completion.text
        choice["message"] = {"role": "assistant", "content": content, "refusal": None}
    else:
        choice["text"] = completion.text
    if request.logprobs is not None:
        choice["logprobs"] = (_chat_logprobs if chat else _completion_logprobs)(tokenizer, completion)
    if job.options.get("return_token_ids"):
        choice["token_ids"] = completion.tokens

    prompt_tokens, generated = len(request.prompt), len(completion.tokens)
    details: Json = {"cached_tokens": completion.cached_tokens}
    if completion.restored_tokens:
        details["restored_tokens"] = completion.restored_tokens
    if completion.missed:
        details["recomputed_tokens"] = completion.missed
    body = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{job.id.rpartition('_')[2]}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": system_fingerprint(model.fingerprint),
        "choices": [choice],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": details,
        },
    }
    return Result(
        "completed", 200, body, None, prompt_tokens, completion.cached_tokens, generated, completion.restored_tokens
    )


def _chat_logprobs(tokenizer: Tokenizer, completion: Completion) -> Json:
    def entry(token: int, logprob: float) -> Json:
        spelling = tokenizer.spelling(token)
        return {"token": _token_text(spelling), "logprob": logprob, "bytes": list(spelling)}

    content = [
        entry(token, logprobs.chosen) | {"top_logprobs": [entry(*other) for other in logprobs.top]}
        for token, logprobs in zip(completion.tokens, completion.logprobs, strict=True)
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(tokenizer: Tokenizer, completion: Completion) -> Json:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    offsets = [0]
    for token in completion.tokens[:-1]:
        offsets.append(offsets[-1] + len(decoder.decode(tokenizer.visible(token))))
    return {
        "tokens": [_token_text(tokenizer.spelling(token)) for token in completion.tokens],
        "token_logprobs": [logprobs.chosen for logprobs in completion.logprobs],
        "top_logprobs": [
            {
                _token_text(tokenizer.spelling(other)): value
                for other, value in [*logprobs.top, (token, logprobs.chosen)]
            }
            for token, logprobs in zip(completion.tokens, completion.logprobs, strict=True)
        ],
        "text_offset": offsets,
    }


def _token_text(spelling: bytes) -> str:
    """Parts of characters are escaped, so that two such tokens never look alike."""
    return spelling.decode(errors="backslashreplace")
