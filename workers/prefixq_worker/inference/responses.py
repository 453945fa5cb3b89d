"""The engine's completions as OpenAI's response body."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from prefixq.protocol.objects import system_fingerprint
from prefixq.protocol.requests import CHAT, Options
from prefixq.store.claims import ClaimedJob
from prefixq.store.columns import Record, new_id
from prefixq.store.results import Result
from prefixq_engine.request import Completion, Request
from prefixq_engine.text.thinking import Markers
from prefixq_engine.text.tokenizer import Tokenizer
from prefixq_engine.text.tool_calls import CallFormat, parse_calls
from prefixq_worker.inference import logprobs

Json = dict[str, Any]


def completed(model: Record, tokenizer: Tokenizer, job: ClaimedJob, request: Request, completion: Completion) -> Result:
    """For a job with one prompt and one answer."""
    return answered(model, tokenizer, job, [request], {request.key: completion})


def answered(
    model: Record,
    tokenizer: Tokenizer,
    job: ClaimedJob,
    requests: Sequence[Request],
    completions: Mapping[int, Completion],
) -> Result:
    """A prompt counts once in the usage, however many answers it has."""
    chat, options = job.url == CHAT, Options(**job.options)
    choices: list[Json] = []
    for index, request in enumerate(requests):
        for completion in (completions[key] for key in request.keys):
            if chat:
                choice = _chat_choice(tokenizer, options, completion)
            else:
                choice = _text_choice(tokenizer, options, index, request, completion)
            ids = {"token_ids": completion.tokens} if options.return_token_ids else {}
            choices.append({"index": len(choices), "finish_reason": completion.finish_reason} | choice | ids)

    firsts, answers = [completions[request.key] for request in requests], completions.values()
    prompt_tokens, generated = sum(len(each.prompt) for each in requests), sum(len(each.tokens) for each in answers)
    cached, restored = sum(each.cached_tokens for each in firsts), sum(each.restored_tokens for each in firsts)
    reasoning = sum(each.reasoning_tokens for each in answers)
    details: Json = {"cached_tokens": cached}
    if restored:
        details["restored_tokens"] = restored
    if missed := sum((Counter(each.missed) for each in firsts), Counter()):
        details["recomputed_tokens"] = dict(missed)
    body = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{job.id.rpartition('_')[2]}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": system_fingerprint(model.fingerprint),
        "numerics": max(each.numerics for each in answers),  # If any answer is inexact, its longer name sorts last.
        "choices": choices,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": prompt_tokens + generated,
            "prompt_tokens_details": details,
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        },
    }
    wanted = [] if options.max_tokens == 0 else answers
    cut_off, empty = (
        sum(each.finish_reason == "length" for each in wanted),
        sum(not each.text.strip() for each in wanted),
    )
    return Result("completed", 200, body, None, prompt_tokens, cached, generated, restored, reasoning, cut_off, empty)


def _chat_choice(tokenizer: Tokenizer, options: Options, completion: Completion) -> Json:
    content = completion.text.removeprefix(" ") if tokenizer.space_prefix else completion.text
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    choice = {"logprobs": None if options.top_logprobs is None else logprobs.of_chat(tokenizer, completion)}
    if completion.reasoning is not None:
        message["reasoning_content"] = completion.reasoning
    if calling := options.calling:
        whole = completion.finish_reason == "stop"
        said, calls = parse_calls(
            content, CallFormat(calling.format), calling.tools, whole=whole, enforced=calling.enforced
        )
        if calls:
            message["content"] = said or None
            message["tool_calls"] = [
                {"id": new_id("call_"), "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
                for c in (calls if calling.several else calls[:1])
            ]
            return choice | {"message": message, "finish_reason": "tool_calls" if whole else "length"}
    return choice | {"message": message}


def _text_choice(tokenizer: Tokenizer, options: Options, index: int, request: Request, completion: Completion) -> Json:
    prompt = request.prompt.tolist() if options.echo else []
    echoed = options.echo[index] if options.echo else ""
    if echoed is None:
        echoed = b"".join(map(tokenizer.spelling, prompt)).decode(errors="replace")
    text = completion.text
    if completion.reasoning_tokens and (markers := Markers.of(tokenizer)):  # Raw text has no field for thinking.
        thought = completion.tokens[: completion.reasoning_tokens]
        shown = (tokenizer.spelling(token) if token == markers.end else tokenizer.visible(token) for token in thought)
        text = b"".join(shown).decode(errors="replace") + text
    wanted = options.top_logprobs is not None
    return {
        "logprobs": logprobs.of_completion(tokenizer, completion, prompt, echoed) if wanted else None,
        "text": echoed + text,
    }
