"""/v1/chat/completions: messages in, and an assistant's message out."""

import secrets
from typing import Literal

from pydantic import BaseModel

from prefixq.protocol.endpoints.answers import (
    Answer,
    AnswerDecoder,
    Choice,
    ChoiceProbability,
    CompletionBody,
    FinishedJob,
    ReusingJob,
    choice_probabilities,
    completion_body,
    reused_completion_body,
    token_text,
)
from prefixq.protocol.endpoints.chat_request import ChatRequest
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.prompts import AnswerForm, FormCompiler, PromptEncoder, Tokens
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import Options
from prefixq.protocol.shape import example


class CalledFunction(BaseModel):
    name: str = example("get_weather")
    arguments: str = example('{"city": "Oslo"}')


class Called(BaseModel):
    id: str = example("call_abc123")
    type: Literal["function"]
    function: CalledFunction


class Reply(BaseModel):
    role: Literal["assistant"]
    content: str | None = example("Blue.")
    refusal: None
    reasoning_content: str | None = None
    tool_calls: list[Called] = []
    function_call: CalledFunction | None = None


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(Alternative):
    top_logprobs: list[Alternative]


class ChatLogprobs(BaseModel):
    content: list[ChatLogprob]
    refusal: None
    choice_probabilities: list[ChoiceProbability] = []


class ChatChoice(Choice):
    message: Reply
    logprobs: ChatLogprobs | None


class ChatCompletion(CompletionBody):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class Chat(Endpoint[ChatRequest]):
    url = "/v1/chat/completions"
    name = "chat_completion"
    example = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 8}
    request_shape = ChatRequest
    response_shape = ChatCompletion
    neutral_values = {"echo": [False]}

    def prompts(self, request: ChatRequest, encoder: PromptEncoder, submitted_at: float) -> list[Tokens]:
        messages = [message.model_dump(exclude_unset=True) for message in request.messages]
        tools = [tool.model_dump(exclude_unset=True) for tool in request.all_tools()]
        prompt = encoder.encode_chat(
            messages,
            tools,
            request.template_variables(),
            submitted_at,
            parse_special=request.parse_special,
            continue_final_message=request.continue_final_message,
            close_thinking=request.forbids_thinking and not request.continued_text,
        )
        return [prompt]

    def answer_form(self, request: ChatRequest, prompts: list[Tokens], compiler: FormCompiler) -> AnswerForm:
        return compiler.message_form(
            prompts[0],
            request.answer_format(),
            request.tool_use(),
            thinking_disabled=request.template_variables().get("enable_thinking") is False,
            thinking_forbidden=request.forbids_thinking,
            continued_text=request.continued_text,
        )

    def default_max_tokens(self, model_default: int) -> int:
        return model_default

    def response(self, job: FinishedJob, decoder: AnswerDecoder) -> Json:
        choices = [_choice(answer, job.options, decoder) for answer in job.answers]
        return completion_body(job, choices, id_prefix="chatcmpl", object_name="chat.completion")

    def reused_response(self, stored: Json, job: ReusingJob) -> Json:
        choices = [_with_new_call_ids(choice) for choice in stored["choices"]]
        return reused_completion_body(stored, job) | {"choices": choices}


def _choice(answer: Answer, options: Options, decoder: AnswerDecoder) -> Json:
    is_mid_text = options.for_response.get("continues_message") and answer.reasoning is None
    content = answer.text if is_mid_text else decoder.message_text(answer)
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if answer.reasoning is not None:
        message["reasoning_content"] = answer.reasoning
    logprobs = None if options.top_logprobs is None else _logprobs(answer, options, decoder)
    choice: Json = {"logprobs": logprobs, "message": message}
    if options.calling is None:
        return choice

    around_calls, calls = decoder.tool_calls(answer, content, options.calling)
    if not calls:
        return choice
    if is_mid_text and around_calls:
        around_calls = content.removesuffix(content.lstrip()) + around_calls
    message["content"] = around_calls or None
    kept_calls = calls if options.calling.several else calls[:1]
    tool_calls = [_tool_call(name, arguments) for name, arguments in kept_calls]
    field = "function_call" if options.for_response.get("function_call") else "tool_calls"
    message[field] = tool_calls[0]["function"] if field == "function_call" else tool_calls
    choice["finish_reason"] = field if answer.finish_reason == "stop" else "length"
    return choice


def _tool_call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _with_new_call_ids(choice: Json) -> Json:
    message = choice["message"]
    if "tool_calls" not in message:
        return choice
    calls = [_tool_call(**call["function"]) for call in message["tool_calls"]]
    return choice | {"message": message | {"tool_calls": calls}}


def _logprobs(answer: Answer, options: Options, decoder: AnswerDecoder) -> Json:
    """Return the logprobs of the tokens that follow the thinking, as the content does."""

    def entry(token: int, logprob: float) -> Json:
        return {"token": token_text(decoder, token), "logprob": logprob, "bytes": list(decoder.spelling(token))}

    content = []
    for token, logprobs in zip(answer.tokens, answer.logprobs, strict=True):
        alternatives = [entry(other, logprob) for other, logprob in logprobs.top]
        content.append(entry(token, logprobs.chosen) | {"top_logprobs": alternatives})
    return {"content": content[answer.reasoning_tokens :], "refusal": None} | choice_probabilities(answer, options)
