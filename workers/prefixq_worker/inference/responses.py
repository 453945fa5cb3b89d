"""Turns the engine's completions into a job's result."""

from collections import Counter
from collections.abc import Sequence

from prefixq.protocol.endpoints.answers import Answer, FinishedJob, TokenCounts
from prefixq.protocol.requests import Calling
from prefixq.store.claims import ClaimedJob
from prefixq.store.results import Result
from prefixq_engine.request import Completion, Request
from prefixq_engine.text.call_formats import CallFormat
from prefixq_engine.text.chat.harmony import Harmony
from prefixq_engine.text.chat.thinking import Markers
from prefixq_engine.text.chat.tool_calls import parse_calls
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer


class ResultBuilder:
    """Builds the results of one model's completed jobs."""

    def __init__(self, tokenizer: Tokenizer, *, model_name: str, model_fingerprint: str) -> None:
        self._decoder = Decoder(tokenizer)
        self._model_name = model_name
        self._model_fingerprint = model_fingerprint

    def build(
        self, job: ClaimedJob, requests: Sequence[Request], completions: Sequence[Sequence[Completion]]
    ) -> Result:
        """Takes the job's requests, and for each of them its `n` completions in order."""
        answers = [
            _answer(prompt_index, request, completion, completions[prompt_index][0])
            for prompt_index, request in enumerate(requests)
            for completion in completions[prompt_index]
        ]
        counts = _token_counts(requests, completions, answers)
        finished = FinishedJob(
            id=job.id,
            model_name=self._model_name,
            model_fingerprint=self._model_fingerprint,
            numerics=_numerics(completions),
            options=job.options,
            answers=answers,
            token_counts=counts,
        )
        # A job that only scores its prompt wants no answer, so none is cut off or empty.
        wanted = [] if job.options.max_tokens == 0 else answers
        return Result(
            status="completed",
            status_code=200,
            response=job.endpoint.response(finished, self._decoder),
            prompt_tokens=counts.prompt,
            cached_tokens=counts.cached,
            generated_tokens=counts.generated,
            restored_tokens=counts.restored,
            reasoning_tokens=counts.reasoning,
            cut_off_answers=sum(answer.finish_reason == "length" for answer in wanted),
            empty_answers=sum(not answer.text.strip() for answer in wanted),
            # Whether choices are weighed depends on `max_tokens`, also for an answer that ends by itself.
            ended_within=None if job.options.weigh_choices else _ended_within(wanted),
        )


class Decoder:
    """The endpoints' `AnswerDecoder`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._markers = Markers.of(tokenizer)
        self._harmony = Harmony.of(tokenizer)

    def spelling(self, token: int) -> bytes:
        return self._tokenizer.spelling(token)

    def visible(self, token: int) -> bytes:
        return self._tokenizer.visible(token)

    def message_text(self, answer: Answer) -> str:
        return answer.text.removeprefix(" ") if self._tokenizer.space_prefix else answer.text

    def thinking_text(self, answer: Answer) -> str:
        if self._markers is None:
            return ""
        pieces = [
            self.spelling(token) if token == self._markers.end else self.visible(token)
            for token in answer.tokens[: answer.reasoning_tokens]
        ]
        return b"".join(pieces).decode(errors="replace")

    def tool_calls(self, answer: Answer, text: str, calling: Calling) -> tuple[str, list[tuple[str, str]]]:
        style = CallFormat(calling.format)
        whole = answer.finish_reason == "stop"
        if self._harmony and style is CallFormat.HARMONY:  # Only its header makes a message a call.
            lead = answer.tokens[: answer.reasoning_tokens]
            written = self._harmony.written_call(self._tokenizer, lead, answer.tokens[answer.reasoning_tokens :])
            _, calls = parse_calls(written, style, calling.tools, whole=whole)
            around_calls = text.removesuffix(written).strip() if calls else text
        else:
            around_calls, calls = parse_calls(text, style, calling.tools, whole=whole, enforced=calling.enforced)
        return around_calls, [(call.name, call.arguments) for call in calls]


def _answer(prompt_index: int, request: Request, completion: Completion, first: Completion) -> Answer:
    """`first` is the request's first answer, which weighs the choices for all if they do not think."""
    return Answer(
        prompt_index=prompt_index,
        prompt=request.prompt,
        tokens=completion.tokens,
        text=completion.text,
        finish_reason=completion.finish_reason,
        reasoning=completion.reasoning,
        reasoning_tokens=completion.reasoning_tokens,
        logprobs=completion.logprobs,
        prompt_logprobs=completion.prompt_logprobs,
        choice_logprobs=completion.choice_logprobs if request.thinking else first.choice_logprobs,
        embedding=completion.embedding,
    )


def _ended_within(answers: Sequence[Answer]) -> int | None:
    if any(answer.finish_reason == "length" for answer in answers):
        return None
    return max((len(answer.tokens) for answer in answers), default=None)


def _numerics(completions: Sequence[Sequence[Completion]]) -> str:
    """A job is inexact if any of its answers is. That answer's name is the longer one, and so sorts last."""
    return max(completion.numerics for of_prompt in completions for completion in of_prompt)


def _token_counts(
    requests: Sequence[Request], completions: Sequence[Sequence[Completion]], answers: Sequence[Answer]
) -> TokenCounts:
    first_completions = [of_prompt[0] for of_prompt in completions]  # A prompt is computed for its first answer.
    recomputed: Counter[str] = Counter()
    for completion in first_completions:
        recomputed += Counter(completion.missed)
    # Where nothing is generated, the choices' tokens are input like any other.
    weighed = [completion for completion in first_completions if not completion.tokens]
    choice_tokens = sum(max(each.choice_tokens, each.computed_choice_tokens) for each in weighed)
    cached_choice_tokens = choice_tokens - sum(each.computed_choice_tokens for each in weighed)
    return TokenCounts(
        prompt=sum(len(request.prompt) for request in requests) + choice_tokens,
        cached=sum(completion.cached_tokens for completion in first_completions) + cached_choice_tokens,
        restored=sum(completion.restored_tokens for completion in first_completions),
        recomputed=recomputed,
        generated=sum(len(answer.tokens) for answer in answers),
        reasoning=sum(answer.reasoning_tokens for answer in answers),
    )
