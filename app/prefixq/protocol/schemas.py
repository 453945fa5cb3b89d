"""The shapes of responses, for the OpenAPI page. `objects` builds them, and a test checks that the two agree."""

from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from prefixq.protocol.endpoints.answers import CachedTokens, ReasoningTokens
from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.shape import example

Item = TypeVar("Item")


class ErrorDetail(BaseModel):
    message: str = example("There is no batch 'batch_abc123'.", "Names the cause and the fix.")
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None = example("not_found")


class Error(BaseModel):
    error: ErrorDetail


class Page(BaseModel, Generic[Item]):
    object: Literal["list"]
    data: list[Item]
    first_id: str | None
    last_id: str | None = Field(description="Pass it as `after` for the next page.")
    has_more: bool


class Model(BaseModel):
    id: str = example("SmolLM2-360M-Instruct")
    object: Literal["model"]
    created: int
    owned_by: str = example("prefixq")
    fingerprint: str = example("fp_5f1c0e9b7a2d4c63")
    context_length: int = example(8192)


class Models(BaseModel):
    object: Literal["list"]
    data: list[Model]


class File(BaseModel):
    id: str = example("file-abc123")
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str = example("in.jsonl")
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"]


class DeletedFile(BaseModel):
    id: str = example("file-abc123")
    object: Literal["file"]
    deleted: Literal[True]


class StoredAnswers(BaseModel):
    object: Literal["stored_answers"]
    answers: int = example(1000)
    bytes: int = example(740_000)


class DeletedAnswers(StoredAnswers):
    deleted: Literal[True]


class BatchUsage(BaseModel):
    input_tokens: int = example(3012)
    input_tokens_details: CachedTokens
    output_tokens: int = example(2)
    output_tokens_details: ReasoningTokens
    total_tokens: int = example(3014)


class RequestCounts(BaseModel):
    total: int = example(1000)
    completed: int = example(412)
    failed: int = example(1, "With the cancelled and the expired.")


class AnswerCounts(BaseModel):
    cut_off: int
    empty: int


class BatchProblem(BaseModel):
    code: str = example("duplicate_custom_id")
    message: str
    line: int | None = None
    param: str | None = None


class BatchProblems(BaseModel):
    object: Literal["list"]
    data: list[BatchProblem]


class Batch(BaseModel):
    id: str = example("batch_abc123")
    object: Literal["batch"]
    endpoint: str = example(Chat.url)
    model: str | None = example("SmolLM2-360M-Instruct")
    errors: BatchProblems | None
    input_file_id: str = example("file-abc123")
    input_filename: str | None = example("tickets.jsonl", "Null once that file is deleted.")
    completion_window: str = example("24h")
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
    reused_answers: int = Field(description="The requests that got a stored answer.")
    restored_tokens: int
    optimum_tokens: int | None = Field(description="Once it has ended: the prompts' tokens, each shared prefix once.")
    metadata: dict[str, str] | None


if TYPE_CHECKING:
    ResponseBody = BaseModel
else:
    ResponseBody = reduce(or_, [endpoint.response_shape for endpoint in ENDPOINTS.values()]) | Error


class JobResponse(BaseModel):
    status_code: int = example(200)
    request_id: str
    body: ResponseBody


class JobError(BaseModel):
    code: str = example("context_length_exceeded")
    message: str


class OutputLine(BaseModel):
    id: str
    custom_id: str | None = example("ticket-17")
    response: JobResponse | None
    error: JobError | None


class Results(BaseModel):
    object: Literal["list"]
    data: list[OutputLine]
    next: str = example("1000", "Pass it as `after` for the following results.")
    has_more: bool


class Job(OutputLine):
    object: Literal["job"]
    status: Literal["completed", "queued", "running", "failed", "cancelled", "expired"]
    url: str = example(Chat.url)
    priority: int
    created_at: int
    finished_at: int | None


class Health(BaseModel):
    status: Literal["ok"]


class Readiness(BaseModel):
    status: Literal["ready", "not ready"]
    database: bool
    disk: bool = Field(description="Whether the database, the files and uploads all have room.")
    broker: bool | None = Field(None, description="In `prefixq api`.")
    dispatcher: bool | None = Field(None, description="Left out while the database cannot tell.")
    worker: bool | None = Field(
        None, description="Whether each model has one. In `prefixq serve`: whether it has loaded."
    )
    problems: list[str] = Field(description="For each check that fails, the cause and the fix.")
