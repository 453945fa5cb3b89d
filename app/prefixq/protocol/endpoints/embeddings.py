"""/v1/embeddings: texts or token ids in, and a vector of length 1 for each out."""

import base64
import struct
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from prefixq.protocol.endpoints.answers import (
    AnswerDecoder,
    CachedTokens,
    FinishedJob,
    ReuseMark,
    ReusingJob,
    completion_usage,
    reused_usage,
)
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.prompts import AnswerForm, FormCompiler, PromptEncoder, Tokens
from prefixq.protocol.endpoints.raw_prompts import RawPrompts, as_list, checked, encode_all
from prefixq.protocol.objects import Json, system_fingerprint
from prefixq.protocol.requests import ModelRequest, Options, Pooling
from prefixq.protocol.shape import example


class EmbeddingRequest(ModelRequest):
    input: RawPrompts
    dimensions: int | None = Field(None, ge=1, lt=2**31)
    encoding_format: Literal["float", "base64"] = "float"
    pooling: Pooling | None = Field(None, description="By default, the one that the model's file names.")

    @field_validator("input", mode="before")
    @classmethod
    def _texts_or_tokens(cls, value: Any) -> Any:
        if value == []:
            raise ValueError("the list is empty; give at least one text")
        inputs = checked(value)
        for index, each in enumerate(as_list(inputs)):
            if not each:
                raise ValueError(f"input {index} is empty; give a text or token ids")
        return inputs

    def options(self) -> Options:
        return self._options(
            max_tokens=0,
            temperature=0.0,
            dimensions=self.dimensions,
            for_response={"encoding_format": self.encoding_format},
        )


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str = example([0.6, -0.8], "With `base64`, the little-endian bytes of float32 numbers.")


class EmbeddingUsage(BaseModel):
    prompt_tokens: int = example(3012)
    total_tokens: int = example(3012)
    prompt_tokens_details: CachedTokens
    reused: ReuseMark = False


class EmbeddingList(BaseModel):
    object: Literal["list"]
    data: list[Embedding]
    model: str = example("Qwen3-Embedding-0.6B")
    system_fingerprint: str = example("fp_5f1c0e9b7a2d4c63")
    numerics: str = example("v3-float16-avx2", "What decided the embeddings' bits, besides model and request.")
    usage: EmbeddingUsage


class Embeddings(Endpoint[EmbeddingRequest]):
    url = "/v1/embeddings"
    name = "embedding"
    example = {"input": ["The parcel is late.", "Where is my order?"], "pooling": "last"}
    request_shape = EmbeddingRequest
    response_shape = EmbeddingList

    def prompts(self, request: EmbeddingRequest, encoder: PromptEncoder, submitted_at: float) -> list[Tokens]:
        return encode_all(
            request.input,
            lambda text: encoder.within_context(encoder.encode_embedded_text(text)),
            lambda ids: encoder.within_context(encoder.encode_ids(ids)),
            param="input",
        )

    def answer_form(self, request: EmbeddingRequest, prompts: list[Tokens], compiler: FormCompiler) -> AnswerForm:
        return compiler.embedding_form(request.pooling)

    def default_max_tokens(self, model_default: int) -> int:
        return 0

    def response(self, job: FinishedJob, decoder: AnswerDecoder) -> Json:
        encode = _in_base64 if job.options.for_response["encoding_format"] == "base64" else list
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": answer.prompt_index, "embedding": encode(answer.embedding)}
                for answer in job.answers
            ],
            "model": job.model_name,
            "system_fingerprint": system_fingerprint(job.model_fingerprint),
            "numerics": job.numerics,
            "usage": _without_answers(completion_usage(job.token_counts)),
        }

    def reused_response(self, stored: Json, job: ReusingJob) -> Json:
        usage = reused_usage(stored["usage"]["prompt_tokens"])
        return stored | {"model": job.model_name, "usage": _without_answers(usage)}


def _in_base64(numbers: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()


def _without_answers(usage: Json) -> Json:
    """Return an `EmbeddingUsage` for a completion's."""
    return {name: value for name, value in usage.items() if name in EmbeddingUsage.model_fields}
