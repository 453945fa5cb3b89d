"""What every endpoint provides: its request, how that becomes prompts, and its response."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel

from prefixq.protocol.endpoints.answers import AnswerDecoder, FinishedJob, ReusingJob
from prefixq.protocol.endpoints.prompts import AnswerForm, FormCompiler, PromptEncoder, Tokens
from prefixq.protocol.errors import RequestError, quoted, too_many_values
from prefixq.protocol.json_text import Unparsed
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import GenerationRequest, ModelRequest
from prefixq.protocol.shape import validated

RequestT = TypeVar("RequestT", bound=ModelRequest)

IGNORED_OPTIONS = frozenset(
    {
        "user",
        "store",
        "metadata",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "prompt_cache_breakpoint",
        "prediction",
        "stream_options",
        "guided_decoding_backend",
    }
)
"""Options that cannot change an answer here."""

NEUTRAL_VALUES: Mapping[str, list[Any]] = {
    "stream": [False],
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "min_tokens": [0],
    "stop_token_ids": [[]],
    "skip_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "use_beam_search": [False],
}
"""Options that no endpoint supports, with the values at which each does nothing. Clients often send these."""


class Endpoint(ABC, Generic[RequestT]):
    """One kind of request. It holds no state, and works alike as a blocking route, a job and a batch's line."""

    url: ClassVar[str]
    name: ClassVar[str]
    """The name of its route on the OpenAPI page."""
    example: ClassVar[Json]
    """A request's body, for the OpenAPI page."""
    request_shape: type[RequestT]
    response_shape: type[BaseModel]
    neutral_values: ClassVar[Mapping[str, list[Any]]] = {}
    """Its own additions to `NEUTRAL_VALUES`."""

    def parse(self, body: Any) -> RequestT:
        """Check all of a body that can be checked without a model. Raises RequestError, which names the option."""
        if isinstance(body, Unparsed):
            raise too_many_values(body.reason)
        if not isinstance(body, dict):
            raise RequestError("The request's body must be a JSON object.", code="invalid_value", param="body")
        unsupported = {**NEUTRAL_VALUES, **self.neutral_values}
        for name, neutral_values in unsupported.items():
            _check_neutral(body, name, neutral_values)
        ignored = IGNORED_OPTIONS.difference(self.request_shape.model_fields)
        kept = {name: value for name, value in body.items() if name not in ignored and name not in unsupported}
        return validated(self.request_shape, kept)

    def takes(self, option: str) -> bool:
        """Return whether its request has this option."""
        return option in self.request_shape.model_fields

    @property
    def writes_text(self) -> bool:
        """Whether it generates text, and so has a use for a length, a format and the options of sampling."""
        return issubclass(self.request_shape, GenerationRequest)

    @abstractmethod
    def prompts(self, request: RequestT, encoder: PromptEncoder, submitted_at: float) -> list[Tokens]:
        """Return the request's prompts, at least one. `submitted_at` is in seconds since 1970."""

    @abstractmethod
    def answer_form(self, request: RequestT, prompts: list[Tokens], compiler: FormCompiler) -> AnswerForm:
        """Return what the engine must enforce in the answers to these prompts. Raises RequestError."""

    @abstractmethod
    def default_max_tokens(self, model_default: int) -> int:
        """Return the `max_tokens` of a request that gives none. Takes the worker's `--default-max-tokens`."""

    @abstractmethod
    def response(self, job: FinishedJob, decoder: AnswerDecoder) -> Json:
        """Return the response's body, in the form of `response_shape`."""

    @abstractmethod
    def reused_response(self, stored: Json, job: ReusingJob) -> Json:
        """Return an identical job's `response` as this job's, and leave `stored` as it is.

        It has new ids and times. Its usage has `reused: true`, all prompt tokens as cached, and none as generated.
        """


def _check_neutral(body: Json, name: str, neutral_values: list[Any]) -> None:
    value = body.get(name)
    if value is None or value in neutral_values:
        return
    if name == "best_of" and value == body.get("n"):  # All candidates are returned, so none is picked.
        return
    message = f"'{name}': {quoted(value)} is not supported here. Remove it."
    if name == "stream":
        message += " This is a batch service: it returns whole answers."
    raise RequestError(message, code="unsupported_parameter", param=name)
