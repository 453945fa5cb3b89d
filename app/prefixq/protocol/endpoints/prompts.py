"""What an endpoint needs of a model to turn a request into prompts. The dispatcher provides it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from prefixq.protocol.errors import RequestError
from prefixq.protocol.formats import AnswerFormat, ToolUse
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import Calling, Pooling

if TYPE_CHECKING:  # The API reads the endpoints too, and needs no numpy.
    import numpy as np
    from numpy.typing import NDArray

Tokens: TypeAlias = "NDArray[np.int32]"

MAX_TOKENS_OF_PROMPTS = 10_000_000


def within_total(prompts: Iterable[Tokens], param: str) -> list[Tokens]:
    """Return a request's prompts. Raises RequestError, which names `param`, as soon as they have too many tokens."""
    encoded = []
    total = 0
    for prompt in prompts:
        encoded.append(prompt)
        total += len(prompt)
        if total > MAX_TOKENS_OF_PROMPTS:
            message = f"The prompts have more than {MAX_TOKENS_OF_PROMPTS:,} tokens in all. Split the request."
            raise RequestError(message, code="invalid_value", param=param)
    return encoded


class PromptEncoder(Protocol):
    """A model's tokenizer and chat template. Each method raises RequestError if the model cannot take the prompt."""

    def encode_text(self, text: str) -> Tokens: ...

    def encode_plain_text(self, text: str) -> Tokens:
        """Markers such as `<|im_end|>` stay text."""

    def encode_embedded_text(self, text: str) -> Tokens:
        """Return the text's tokens, and then the end token if the model's tokenizer appends one."""

    def encode_ids(self, ids: list[int]) -> Tokens:
        """Return the ids as they are, if all are in the vocabulary."""

    def within_context(self, prompt: Tokens) -> Tokens:
        """Return the prompt, if the context holds it without an answer."""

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
        """Render the chat template with these variables, and encode its text.

        Markers such as `<|im_end|>` in the messages, tools and variables stay text, unless `parse_special`.
        With `continue_final_message`, the prompt ends where the last message's content does.
        With `close_thinking`, a thinking block that the template has just opened is closed.
        """

    def encode_questions(
        self, messages: Sequence[Json], questions: Iterable[str], answer_start: str, submitted_at: float
    ) -> Iterator[Tokens]:
        """Yield a chat's prompt for each question, which follows the last message's text after a space.

        The messages are rendered and encoded once. Thinking is off, and each reply has begun with `answer_start`.
        """


@dataclass(frozen=True)
class AnswerForm:
    """What the engine enforces in an answer, and how the worker reads it. Each field is one of `Options`."""

    grammar: str | None = None
    choices: list[list[list[int]]] = field(default_factory=list)
    weighed_by_mean: list[int] = field(default_factory=list)
    thinking: str | None = None
    calling: Calling | None = None
    banned: list[int] = field(default_factory=list)
    pooling: Pooling | None = None


class FormCompiler(Protocol):
    """Compiles formats and tools for one model. Each method raises RequestError for what cannot be enforced."""

    def choices_form(self, lists: Sequence[Sequence[str]], param: str) -> AnswerForm:
        """Return the form of a list of distinct choices for each prompt. An error names `param`."""

    def embedding_form(self, pooling: Pooling | None) -> AnswerForm:
        """Return the form of an embedding with this pooling, or else with the one that the model names."""

    def text_form(self, prompts: list[Tokens], answer_format: AnswerFormat | None) -> AnswerForm:
        """Return the form of raw text that continues these prompts."""

    def message_form(
        self,
        prompt: Tokens,
        answer_format: AnswerFormat | None,
        tool_use: ToolUse | None,
        *,
        thinking_disabled: bool,
        thinking_forbidden: bool = False,
        continued_text: str = "",
    ) -> AnswerForm:
        """Return the form of an assistant's message, which may think first and may call tools.

        `thinking_disabled` says what the template was told, and `thinking_forbidden` keeps the answer from thinking.
        `continued_text` is the start of the message, if the prompt ends with that.
        """
