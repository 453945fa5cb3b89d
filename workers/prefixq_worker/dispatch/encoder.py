"""Turns text, token ids and chats into one model's prompts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from prefixq.protocol.errors import RequestError
from prefixq.protocol.lengths import LengthLimit
from prefixq.protocol.objects import Json
from prefixq_engine.errors import PromptError
from prefixq_engine.text.chat.harmony import Harmony
from prefixq_engine.text.chat.sources import TemplateSources
from prefixq_engine.text.chat.template import ChatTemplate
from prefixq_engine.text.chat.thinking import SPELT_END, Markers, Thinking, opens_spelt_block
from prefixq_engine.text.chat.tool_calls import call_format
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens, as_tokens

QUESTION_PLACE = "Xq7Placeholder7qX"
"""Stands for the question while a chat is rendered. Nothing but the template's own text follows it."""


class Encoder:
    """The endpoints' `PromptEncoder`."""

    def __init__(self, tokenizer: Tokenizer, templates: TemplateSources, context: LengthLimit) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(templates.plain, tokenizer.marker_texts, tokenizer.special_tokens)
        self._tools_template = ChatTemplate(templates.with_tools, tokenizer.marker_texts, tokenizer.special_tokens)
        self._thinking_markers = Markers.of(tokenizer)
        self._harmony = Harmony.of(tokenizer)
        self._supports_tools = call_format(templates.with_tools) is not None
        self._context = context

    def encode_text(self, text: str) -> Tokens:
        return self._encode(text, is_fragment=False)

    def encode_plain_text(self, text: str) -> Tokens:
        escaped, _ = self._tokenizer.special_tokens.escaped(text, self._context.tokens)
        return self.encode_text(escaped)

    def encode_embedded_text(self, text: str) -> Tokens:
        return np.concatenate([self.encode_text(text), self._tokenizer.appended])

    def encode_ids(self, ids: list[int]) -> Tokens:
        last_id = len(self._tokenizer) - 1
        if ids and (min(ids) < 0 or max(ids) > last_id):
            raise RequestError(f"The prompt has a token id outside this model's 0 to {last_id}.", code="invalid_prompt")
        return as_tokens(ids)

    def within_context(self, prompt: Tokens) -> Tokens:
        self._context.room(len(prompt), max_tokens=0)
        return prompt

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
            message = "'tools' is not supported for this model: its template has no known format of calls."
            fix = "Ask for JSON with a chat's 'response_format', or a response's 'text.format'."
            raise RequestError(f"{message} {fix}", code="unsupported_parameter", param="tools")
        if tools:
            variables = {**variables, "tools": tools}
        text = self._render(
            messages,
            variables,
            submitted_at,
            parse_special=parse_special,
            continue_final_message=continue_final_message,
        )
        prompt = self.encode_text(text)
        if self._harmony:  # Its templates have no switch. Beside tools, a grammar leaves the way to a call open.
            close_thinking = variables.get("enable_thinking") is False and not tools
        if close_thinking and (closing := self._closing_of_thinking(prompt)):
            return self.encode_text(text + closing)
        return prompt

    def encode_questions(
        self, messages: Sequence[Json], questions: Iterable[str], answer_start: str, submitted_at: float
    ) -> Iterator[Tokens]:
        *earlier, last = messages
        marked = last | {"content": f"{last['content']} {QUESTION_PLACE}"}
        text = self._render([*earlier, marked], {"enable_thinking": False}, submitted_at)
        head, found, tail = text.rpartition(f" {QUESTION_PLACE}")
        if not found:
            message = "The model's chat template leaves out the end of the user's message, where the question stands."
            raise RequestError(f"{message} Use another model.", code="chat_template_error")
        shared = self.encode_text(head)
        tail += self._closing_of_thinking(self._tokenizer.encode(tail, add_bos=False))
        tail += self._space_before_reply(tail)
        for question in questions:
            escaped, _ = self._tokenizer.special_tokens.escaped(question, self._context.tokens)
            yield np.concatenate([shared, self._encode(f" {escaped}{tail}{answer_start}", is_fragment=True)])

    def _encode(self, text: str, *, is_fragment: bool) -> Tokens:
        """A fragment goes on from other text, so it gets no BOS and no space before it."""
        try:
            fewest = self._tokenizer.fewest_tokens(text, self._context.tokens)
            if fewest > self._context.tokens:  # Refused before the work of tokenising it.
                raise self._context.exceeded(f"more than {fewest:,}")
            if is_fragment:
                return as_tokens(self._tokenizer.encode_fragment(text, verbatim=False))
            return self._tokenizer.encode(text)
        except PromptError as error:
            raise RequestError(str(error), code=error.code) from None

    def _render(
        self, messages: Sequence[Json], variables: Mapping[str, Any], submitted_at: float, **options: bool
    ) -> str:
        now = datetime.fromtimestamp(submitted_at).astimezone()
        template = self._tools_template if variables.get("tools") else self._template
        try:
            return template.render(messages, now, variables, most_escapes=self._context.tokens, **options)
        except PromptError as error:
            raise RequestError(str(error), code=error.code) from None

    def _closing_of_thinking(self, prompt: Tokens) -> str:
        """Return the text that closes a thinking block which the prompt has just opened, or opens the final channel."""
        if self._harmony:
            try:
                return self._harmony.way_to_final(self._tokenizer, prompt)
            except PromptError as error:
                raise RequestError(str(error), code=error.code) from None
        markers = self._thinking_markers
        if markers and markers.after(self._tokenizer, prompt) is Thinking.OPEN:
            return markers.closing(self._tokenizer)
        if markers is None and opens_spelt_block(self._tokenizer, prompt):
            return f"{SPELT_END}\n\n"
        return ""

    def _space_before_reply(self, tail: str) -> str:
        """Models whose tokenizer puts a space before a text write one. Behind a special token, encoding adds it."""
        after_special_tokens = self._tokenizer.special_tokens.split(tail)[-1]
        return " " if self._tokenizer.space_prefix and after_special_tokens[-1:].strip() else ""
