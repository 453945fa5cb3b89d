"""/v1/completions: raw text or token ids in, and their continuation out."""

import codecs
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from prefixq.protocol.endpoints.answers import (
    Answer,
    AnswerDecoder,
    Choice,
    ChoiceProbability,
    CompletionBody,
    FinishedJob,
    ReusingJob,
    TokenLogprobs,
    choice_probabilities,
    completion_body,
    reused_completion_body,
    token_text,
)
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.prompts import AnswerForm, FormCompiler, PromptEncoder, Tokens
from prefixq.protocol.endpoints.raw_prompts import RawPrompts, as_list, checked, encode_all
from prefixq.protocol.endpoints.truncation import TruncatableRequest
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import Alternatives, Options
from prefixq.protocol.shape import example

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES = 2048


class CompletionRequest(TruncatableRequest):
    prompt: RawPrompts
    logprobs: Alternatives | None = None
    echo: bool = False
    parse_special: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _texts_or_tokens(cls, prompt: Any) -> Any:
        return checked(prompt)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _switch_as_count(cls, logprobs: Any) -> Any:
        """Take a chat's spelling too, in which true asks for no alternatives."""
        if isinstance(logprobs, bool):
            return 0 if logprobs else None
        return logprobs

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("'max_tokens' must be at least 1, unless 'echo' is true")
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"the prompts times 'n' are more than {MAX_CHOICES:,}; split the request")
        return self

    @property
    def prompts(self) -> list[str | list[int]]:
        return as_list(self.prompt)

    def texts(self) -> dict[int, str]:
        return {0: self.prompt} if isinstance(self.prompt, str) else {}

    def with_texts(self, texts: dict[int, str]) -> Self:
        return self.model_copy(update={"prompt": texts[0]})

    def options(self) -> Options:
        alternatives = self.logprobs if self.top_logprobs is None else self.top_logprobs
        texts = [prompt if isinstance(prompt, str) else None for prompt in self.prompts]
        return self._options(top_logprobs=alternatives, echo=texts if self.echo else [])


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None] = Field(description="Null for the first token of an echoed prompt.")
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]
    choice_probabilities: list[ChoiceProbability] = []


class TextChoice(Choice):
    text: str = example(" there was a fox.")
    logprobs: TextLogprobs | None


class TextCompletion(CompletionBody):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class Completions(Endpoint[CompletionRequest]):
    url = "/v1/completions"
    name = "completion"
    example = {"prompt": "Once upon a time", "max_tokens": 8}
    request_shape = CompletionRequest
    response_shape = TextCompletion
    neutral_values = {"tools": [[]], "tool_choice": ["none", "auto"], "parallel_tool_calls": [True, False]}

    def prompts(self, request: CompletionRequest, encoder: PromptEncoder, submitted_at: float) -> list[Tokens]:
        encode_text = encoder.encode_text if request.parse_special else encoder.encode_plain_text
        return encode_all(request.prompt, encode_text, encoder.encode_ids, param="prompt")

    def answer_form(self, request: CompletionRequest, prompts: list[Tokens], compiler: FormCompiler) -> AnswerForm:
        return compiler.text_form(prompts, request.answer_format())

    def default_max_tokens(self, model_default: int) -> int:
        return DEFAULT_MAX_TOKENS

    def response(self, job: FinishedJob, decoder: AnswerDecoder) -> Json:
        choices = [_choice(answer, job.options, decoder) for answer in job.answers]
        return completion_body(job, choices, id_prefix="cmpl", object_name="text_completion")

    def reused_response(self, stored: Json, job: ReusingJob) -> Json:
        return reused_completion_body(stored, job)


def _choice(answer: Answer, options: Options, decoder: AnswerDecoder) -> Json:
    echoed_tokens: list[int] = []
    echoed_text: str | None = ""
    if options.echo:
        echoed_tokens = answer.prompt.tolist()
        echoed_text = options.echo[answer.prompt_index]
    if echoed_text is None:  # The prompt came as token ids.
        echoed_text = b"".join(map(decoder.spelling, echoed_tokens)).decode(errors="replace")
    logprobs = None
    if options.top_logprobs is not None:
        logprobs = _logprobs(answer, echoed_tokens, echoed_text, decoder) | choice_probabilities(answer, options)
    # This response has no field for the thinking, so it stays in the text.
    return {"logprobs": logprobs, "text": echoed_text + decoder.thinking_text(answer) + answer.text}


def _logprobs(answer: Answer, echoed_tokens: list[int], echoed_text: str, decoder: AnswerDecoder) -> Json:
    tokens = [*echoed_tokens, *answer.tokens]
    entries: list[TokenLogprobs | None] = [*answer.prompt_logprobs, *answer.logprobs]
    if echoed_tokens:
        entries.insert(0, None)  # Nothing predicts a prompt's first token.

    def alternatives(token: int, entry: TokenLogprobs) -> dict[str, float]:
        return {token_text(decoder, other): logprob for other, logprob in [*entry.top, (token, entry.chosen)]}

    return {
        "tokens": [token_text(decoder, token) for token in tokens],
        "token_logprobs": [entry.chosen if entry else None for entry in entries],
        "top_logprobs": [
            alternatives(token, entry) if entry else None for token, entry in zip(tokens, entries, strict=True)
        ],
        "text_offset": _text_offsets(answer, echoed_tokens, echoed_text, decoder),
    }


def _text_offsets(answer: Answer, echoed_tokens: list[int], echoed_text: str, decoder: AnswerDecoder) -> list[int]:
    """Return the character of the choice's text at which each token starts."""
    *prompt_starts, spelled_length = _boundaries(map(decoder.spelling, echoed_tokens))
    answer_starts = _boundaries(map(decoder.visible, answer.tokens))[:-1]
    # What encoding put before the text, a BOS or a space, takes no room in it.
    added_length = spelled_length - len(echoed_text)
    in_prompt = [max(0, start - added_length) for start in prompt_starts]
    in_answer = [len(echoed_text) + start for start in answer_starts]
    return in_prompt + in_answer


def _boundaries(pieces: Iterable[bytes]) -> list[int]:
    """Return the number of characters before each piece of UTF-8, and then the number in all."""
    utf8 = codecs.getincrementaldecoder("utf-8")("replace")
    return [0, *accumulate(len(utf8.decode(piece)) for piece in pieces)]
