"""What an endpoint is given to build a response, and the parts that responses have in common."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, Field

from prefixq.protocol.endpoints.prompts import Tokens
from prefixq.protocol.objects import Json, system_fingerprint
from prefixq.protocol.requests import Calling, Options
from prefixq.protocol.shape import example


class TokenLogprobs(Protocol):
    @property
    def chosen(self) -> float:
        """The logprob of the token at this position."""

    @property
    def top(self) -> Sequence[tuple[int, float]]:
        """The likeliest tokens at this position, each with its logprob."""


@dataclass(frozen=True)
class Answer:
    """One generated answer to one of a job's prompts."""

    prompt_index: int
    prompt: Tokens
    tokens: list[int]
    """All that was generated, with the thinking and the token that ended the answer."""
    text: str
    """What follows the thinking."""
    finish_reason: str
    reasoning: str | None
    reasoning_tokens: int
    logprobs: Sequence[TokenLogprobs]
    prompt_logprobs: Sequence[TokenLogprobs]
    """Those of the prompt's tokens from the second on, if the prompt was scored."""
    choice_logprobs: Sequence[float]
    """Each choice's among the choices, if they were weighed."""
    embedding: Sequence[float]
    """The prompt's, if the job has a pooling."""


@dataclass(frozen=True)
class TokenCounts:
    """A job's usage. A prompt counts once, however many answers it has."""

    prompt: int
    cached: int
    restored: int
    recomputed: Mapping[str, int]
    """By reason."""
    generated: int
    reasoning: int

    @classmethod
    def all_cached(cls, prompt: int) -> "TokenCounts":
        return cls(prompt, cached=prompt, restored=0, recomputed={}, generated=0, reasoning=0)


@dataclass(frozen=True)
class FinishedJob:
    id: str
    model_name: str
    model_fingerprint: str
    numerics: str
    """What decided the answers' bits, besides the model and the request."""
    options: Options
    answers: Sequence[Answer]
    """The first prompt's `n` answers, then the second prompt's, and so on."""
    token_counts: TokenCounts


@dataclass(frozen=True)
class ReusingJob:
    """A job that gets the stored answer of an identical one. Its `max_tokens` and its model's name may differ."""

    id: str
    model_name: str
    options: Options


class AnswerDecoder(Protocol):
    """Reads a model's answers. The worker provides it."""

    def spelling(self, token: int) -> bytes:
        """Return a token's bytes, also for a control token."""

    def visible(self, token: int) -> bytes:
        """Return what a token adds to an answer's text, which is nothing for a control token."""

    def message_text(self, answer: Answer) -> str:
        """Return the answer's text without the space that some tokenizers put at the start."""

    def thinking_text(self, answer: Answer) -> str:
        """Return the answer's thinking with its end marker, as it would stand in raw text."""

    def tool_calls(self, answer: Answer, text: str, calling: Calling) -> tuple[str, list[tuple[str, str]]]:
        """Return what the answer's `text` has around its calls, and each call's name and JSON arguments."""


class CachedTokens(BaseModel):
    cached_tokens: int = example(2990, "Prompt tokens that were not computed for this work.")
    restored_tokens: int = Field(0, description="Those of them that were read from a checkpoint.")
    recomputed_tokens: dict[str, int] = Field({}, description="By reason: tokens that earlier work had computed too.")


class ReasoningTokens(BaseModel):
    reasoning_tokens: int


ReuseMark = Annotated[bool, Field(description="Present if this is a stored answer, for which nothing was computed.")]


class Usage(BaseModel):
    prompt_tokens: int = example(3012)
    completion_tokens: int = example(2)
    total_tokens: int = example(3014)
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens | None = None
    reused: ReuseMark = False


class InputTokens(CachedTokens):
    cache_write_tokens: Literal[0] = Field(description="Filling the cache is no extra work here.")


class InputOutputUsage(BaseModel):
    """`Usage`, as OpenAI's later endpoints spell it."""

    input_tokens: int = example(3012)
    input_tokens_details: InputTokens
    output_tokens: int = example(2)
    output_tokens_details: ReasoningTokens
    total_tokens: int = example(3014)
    reused: ReuseMark = False


class Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"]
    token_ids: list[int] = Field([], description="With `return_token_ids`.")


class ChoiceProbability(BaseModel):
    value: str = example("yes")
    probability: float = example(0.93)
    logprob: float = example(-0.0726)


class CompletionBody(BaseModel):
    id: str
    created: int
    model: str = example("SmolLM2-360M-Instruct")
    system_fingerprint: str = example("fp_5f1c0e9b7a2d4c63")
    numerics: str | None = Field(
        None,
        examples=["v3-float16-avx2"],
        description="What decided the answer's bits, besides model and request. Results stored by 0.1 lack it.",
    )
    truncated_characters: int = Field(0, description="Those that `truncate` took out of the prompt. Absent if none.")
    usage: Usage


def completion_body(job: FinishedJob, choices: Sequence[Json], *, id_prefix: str, object_name: str) -> Json:
    """Return a `CompletionBody`. `choices` has the endpoint's own fields for each of the job's answers."""
    numbered = []
    for index, (answer, own_fields) in enumerate(zip(job.answers, choices, strict=True)):
        choice = {"index": index, "finish_reason": answer.finish_reason} | own_fields
        if job.options.return_token_ids:
            choice["token_ids"] = answer.tokens
        numbered.append(choice)
    body = {
        "id": f"{id_prefix}-{job.id.rpartition('_')[2]}",
        "object": object_name,
        "created": int(time.time()),
        "model": job.model_name,
        "system_fingerprint": system_fingerprint(job.model_fingerprint),
        "numerics": job.numerics,
        "choices": numbered,
        "usage": completion_usage(job.token_counts),
    }
    if job.options.truncated_characters:
        body["truncated_characters"] = job.options.truncated_characters
    return body


def reused_completion_body(stored: Json, job: ReusingJob) -> Json:
    """Return a stored `CompletionBody` with this job's id and time, and a usage in which nothing was computed."""
    id_prefix = stored["id"].rpartition("-")[0]
    return stored | {
        "id": f"{id_prefix}-{job.id.rpartition('_')[2]}",
        "created": int(time.time()),
        "model": job.model_name,
        "usage": reused_usage(stored["usage"]["prompt_tokens"]),
    }


def reused_usage(prompt_tokens: int) -> Json:
    """Return the `Usage` of a job that got a stored answer."""
    return completion_usage(TokenCounts.all_cached(prompt_tokens)) | {"reused": True}


def input_output_usage(counts: TokenCounts) -> Json:
    """Return an `InputOutputUsage`."""
    usage = completion_usage(counts)
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": usage["completion_tokens_details"],
        "total_tokens": usage["total_tokens"],
    }


def reused_input_output_usage(input_tokens: int) -> Json:
    return input_output_usage(TokenCounts.all_cached(input_tokens)) | {"reused": True}


def choice_probabilities(answer: Answer, options: Options) -> Json:
    """Return the field that an answer's logprobs get if its choices were weighed."""
    if not answer.choice_logprobs:
        return {}
    weighed = zip(options.for_response["choices"], answer.choice_logprobs, strict=True)
    entries = [{"value": text, "probability": math.exp(logprob), "logprob": logprob} for text, logprob in weighed]
    return {"choice_probabilities": entries}


def token_text(decoder: AnswerDecoder, token: int) -> str:
    """Return a token's name in logprobs. Parts of characters are escaped, so that no two tokens look alike."""
    return decoder.spelling(token).decode(errors="backslashreplace")


def completion_usage(counts: TokenCounts) -> Json:
    details: Json = {"cached_tokens": counts.cached}
    if counts.restored:
        details["restored_tokens"] = counts.restored
    if counts.recomputed:
        details["recomputed_tokens"] = dict(counts.recomputed)
    return {
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.generated,
        "total_tokens": counts.prompt + counts.generated,
        "prompt_tokens_details": details,
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
    }
