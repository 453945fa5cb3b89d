"""The shapes of responses, for the OpenAPI page. `objects` and the worker build them; a test checks that they agree."""

from typing import Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from prefixq.protocol.requests import CHAT

Item = TypeVar("Item")
FinishReason = Literal["stop", "length", "tool_calls"]


def _like(example: Any, description: str | None = None) -> Any:
    return Field(examples=[example], description=description)


class ErrorDetail(BaseModel):
    message: str = _like("There is no batch 'batch_abc123'.", "Names the cause and the fix.")
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None = _like("not_found")


class Error(BaseModel):
    error: ErrorDetail


class Page(BaseModel, Generic[Item]):
    object: Literal["list"]
    data: list[Item]
    first_id: str | None
    last_id: str | None = Field(description="Pass it as `after` for the next page.")
    has_more: bool


class Model(BaseModel):
    id: str = _like("SmolLM2-360M-Instruct")
    object: Literal["model"]
    created: int
    owned_by: str = _like("prefixq")
    fingerprint: str = _like("fp_5f1c0e9b7a2d4c63")
    context_length: int = _like(8192)


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class File(BaseModel):
    id: str = _like("file-abc123")
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str = _like("in.jsonl")
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"]


class DeletedFile(BaseModel):
    id: str = _like("file-abc123")
    object: Literal["file"]
    deleted: Literal[True]


class CachedTokens(BaseModel):
    cached_tokens: int = _like(2990, "Prompt tokens that were not computed for this work.")
    restored_tokens: int = Field(0, description="Those of them that were read from a checkpoint.")
    recomputed_tokens: dict[str, int] = Field({}, description="By reason: tokens that earlier work had computed too.")


class ReasoningTokens(BaseModel):
    reasoning_tokens: int


class BatchUsage(BaseModel):
    input_tokens: int = _like(3012)
    input_tokens_details: CachedTokens
    output_tokens: int = _like(2)
    output_tokens_details: ReasoningTokens
    total_tokens: int = _like(3014)


class RequestCounts(BaseModel):
    total: int = _like(1000)
    completed: int = _like(412)
    failed: int = _like(1, "With the cancelled and the expired.")


class AnswerCounts(BaseModel):
    cut_off: int
    empty: int


class BatchProblem(BaseModel):
    code: str = _like("duplicate_custom_id")
    message: str
    line: int | None = None
    param: str | None = None


class BatchProblems(BaseModel):
    object: Literal["list"]
    data: list[BatchProblem]


class Batch(BaseModel):
    id: str = _like("batch_abc123")
    object: Literal["batch"]
    endpoint: str = _like(CHAT)
    model: str | None = _like("SmolLM2-360M-Instruct")
    errors: BatchProblems | None
    input_file_id: str = _like("file-abc123")
    completion_window: str = _like("24h")
    status: Literal[
        "in_progress", "validating", "finalizing", "cancelling", "completed", "failed", "cancelled", "expired"
    ]
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    in_progress_at: int | None
    expires_at: int | None
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelling_at: int | None
    cancelled_at: int | None
    request_counts: RequestCounts
    usage: BatchUsage
    answer_counts: AnswerCounts
    restored_tokens: int
    optimum_tokens: int | None = Field(description="Once it has ended: the prompts' tokens, each shared prefix once.")
    metadata: dict[str, str] | None


class Usage(BaseModel):
    prompt_tokens: int = _like(3012)
    completion_tokens: int = _like(2)
    total_tokens: int = _like(3014)
    prompt_tokens_details: CachedTokens
    completion_tokens_details: ReasoningTokens | None = None


class CalledFunction(BaseModel):
    name: str = _like("get_weather")
    arguments: str = _like('{"city": "Oslo"}')


class Called(BaseModel):
    id: str = _like("call_abc123")
    type: Literal["function"]
    function: CalledFunction


class Reply(BaseModel):
    role: Literal["assistant"]
    content: str | None = _like("Blue.")
    refusal: None
    reasoning_content: str | None = None
    tool_calls: list[Called] = []


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[ChatLogprob]
    refusal: None


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None] = Field(description="Null for the first token of an echoed prompt.")
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class _Choice(BaseModel):
    index: int
    finish_reason: FinishReason
    token_ids: list[int] = Field([], description="With `return_token_ids`.")


class ChatChoice(_Choice):
    message: Reply
    logprobs: ChatLogprobs | None


class TextChoice(_Choice):
    text: str = _like(" there was a fox.")
    logprobs: TextLogprobs | None


class _Completion(BaseModel):
    id: str
    created: int
    model: str = _like("SmolLM2-360M-Instruct")
    system_fingerprint: str = _like("fp_5f1c0e9b7a2d4c63")
    numerics: str | None = Field(
        None,
        examples=["v2-float16-avx2"],
        description="What decided the answer's bits, besides model and request. Results stored by 0.1 lack it.",
    )
    usage: Usage


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class TextCompletion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class JobResponse(BaseModel):
    status_code: int = _like(200)
    request_id: str
    body: ChatCompletion | TextCompletion | Error


class JobError(BaseModel):
    code: str = _like("context_length_exceeded")
    message: str


class OutputLine(BaseModel):
    id: str
    custom_id: str | None = _like("ticket-17")
    response: JobResponse | None
    error: JobError | None


class Results(BaseModel):
    object: Literal["list"]
    data: list[OutputLine]
    next: str = _like("1000", "Pass it as `after` for the following results.")
    has_more: bool


class Job(OutputLine):
    object: Literal["job"]
    status: Literal["completed", "queued", "running", "failed", "cancelled", "expired"]
    url: str = _like(CHAT)
    priority: int
    created_at: int
    finished_at: int | None


class Health(BaseModel):
    status: Literal["ok"]


class Readiness(BaseModel):
    status: Literal["ready", "not ready"]
    database: bool
    worker: bool | None = Field(None, description="In `prefixq serve`.")
