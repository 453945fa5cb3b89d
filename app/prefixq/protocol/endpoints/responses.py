"""/v1/responses, without stored state: a chat in another spelling."""

from typing import Any

from prefixq.protocol.endpoints.answers import AnswerDecoder, FinishedJob, ReusingJob
from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.prompts import AnswerForm, FormCompiler, PromptEncoder, Tokens
from prefixq.protocol.endpoints.responses_body import Response, response_body, reused_response_body
from prefixq.protocol.endpoints.responses_request import ResponseRequest
from prefixq.protocol.errors import RequestError
from prefixq.protocol.objects import Json

SEND_IT_ALL = "Send the whole conversation in 'input', with the items of each earlier 'output'."
NEEDS_STATE = {
    "previous_response_id": f"responses are not stored. {SEND_IT_ALL}",
    "conversation": f"conversations are not stored. {SEND_IT_ALL}",
    "prompt": "prompt templates are not stored. Send the text in 'instructions' and 'input'.",
    "background": "responses are not stored. Queue the request with POST /v1/jobs, or in a batch.",
    "context_management": "no conversation is compacted. Shorten 'input' yourself.",
    "moderation": "there is no model for it. Remove it.",
}
"""Options that need what OpenAI's service stores or hosts, each with the cause of its refusal and the fix."""

CHAT = Chat()


class Responses(Endpoint[ResponseRequest]):
    url = "/v1/responses"
    name = "response"
    example = {"instructions": "Answer in one word.", "input": "Name a colour.", "max_output_tokens": 8}
    request_shape = ResponseRequest
    response_shape = Response
    neutral_values = {"background": [False], "context_management": [[]]}

    def parse(self, body: Any) -> ResponseRequest:
        for name, reason in NEEDS_STATE.items():
            if isinstance(body, dict) and body.get(name):
                raise RequestError(f"'{name}' is not supported: {reason}", code="unsupported_parameter", param=name)
        return super().parse(body)

    def prompts(self, request: ResponseRequest, encoder: PromptEncoder, submitted_at: float) -> list[Tokens]:
        return CHAT.prompts(request.as_chat, encoder, submitted_at)

    def answer_form(self, request: ResponseRequest, prompts: list[Tokens], compiler: FormCompiler) -> AnswerForm:
        return CHAT.answer_form(request.as_chat, prompts, compiler)

    def default_max_tokens(self, model_default: int) -> int:
        return CHAT.default_max_tokens(model_default)

    def response(self, job: FinishedJob, decoder: AnswerDecoder) -> Json:
        return response_body(CHAT.response(job, decoder), job)

    def reused_response(self, stored: Json, job: ReusingJob) -> Json:
        return reused_response_body(stored, job)
