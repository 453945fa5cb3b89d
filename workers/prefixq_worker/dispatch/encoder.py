"""Turns text, token ids and chats into one model's prompts."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from prefixq.protocol.errors import RequestError
from prefixq.protocol.lengths import LengthLimit
from prefixq.protocol.objects import Json
from prefixq_engine.errors import PromptError
from prefixq_engine.text.chat.template import ChatTemplate
from prefixq_engine.text.chat.thinking import Markers, Thinking
from prefixq_engine.text.chat.tool_calls import call_format
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens, as_tokens


class Encoder:
    """The endpoints' `PromptEncoder`."""

    def __init__(self, tokenizer: Tokenizer, template: str, context: LengthLimit) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(template, tokenizer.marker_texts, tokenizer.special_tokens)
        self._thinking_markers = Markers.of(tokenizer)
        self._supports_tools = call_format(template) is not None
        self._context = context

    def encode_text(self, text: str) -> Tokens:
        try:
            fewest = self._tokenizer.fewest_tokens(text, self._context.tokens)
            if fewest > self._context.tokens:  # Refused before the work of tokenising it.
                raise self._context.exceeded(f"more than {fewest:,}")
            return self._tokenizer.encode(text)
        except PromptError as error:
            raise RequestError(str(error), code=error.code) from None

    def encode_ids(self, ids: list[int]) -> Tokens:
        last_id = len(self._tokenizer) - 1
        if ids and (min(ids) < 0 or max(ids) > last_id):
            raise RequestError(f"The prompt has a token id outside this model's 0 to {last_id}.", code="invalid_prompt")
        return as_tokens(ids)

    def encode_chat(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        variables: Mapping[str, Any],
        submitted_at: float,
        *,
        parse_special: bool = False,
        continue_final_message: bool = False,
        close_thinking: bool = False,
    ) -> Tokens:
        if tools and not self._supports_tools:
            message = "'tools' is not supported for this model: its template has neither of Qwen's formats of calls."
            raise RequestError(f"{message} Use 'response_format'.", code="unsupported_parameter", param="tools")
        if tools:
            variables = {**variables, "tools": tools}
        try:
            text = self._template.render(
                messages,
                datetime.fromtimestamp(submitted_at).astimezone(),
                variables,
                parse_special=parse_special,
                continue_final_message=continue_final_message,
                most_escapes=self._context.tokens,
            )
        except PromptError as error:
            raise RequestError(str(error), code=error.code) from None
        prompt = self.encode_text(text)
        markers = self._thinking_markers
        if close_thinking and markers and markers.after(self._tokenizer, prompt) is Thinking.OPEN:
            return self.encode_text(text + markers.closing(self._tokenizer))
        return prompt
