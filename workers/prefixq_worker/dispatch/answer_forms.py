"""Compiles a request's format and tools into what the engine enforces, for one model."""

import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from prefixq.protocol.endpoints.prompts import AnswerForm
from prefixq.protocol.errors import RequestError
from prefixq.protocol.formats import AnswerFormat, StructuredOutputs, ToolUse
from prefixq.protocol.requests import Calling, Pooling
from prefixq_engine.errors import PromptError
from prefixq_engine.text.call_formats import SYNTAXES, CallFormat, Syntax
from prefixq_engine.text.chat.harmony import Harmony
from prefixq_engine.text.chat.sources import TemplateSources
from prefixq_engine.text.chat.thinking import Markers, Thinking, opens_spelt_block
from prefixq_engine.text.chat.tool_calls import call_format
from prefixq_engine.text.grammars.constraint import Constraints, continuing
from prefixq_engine.text.grammars.grammar import ANYTHING, Grammar
from prefixq_engine.text.grammars.harmony_turn import HarmonyTurn
from prefixq_engine.text.grammars.json_grammar import JsonGrammars
from prefixq_engine.text.grammars.parameters import text_parameters
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens
from prefixq_worker.dispatch.choice_tokens import encode_choices


class AnswerForms:
    """The endpoints' `FormCompiler`."""

    def __init__(self, tokenizer: Tokenizer, templates: TemplateSources, pooling: Pooling | None = None) -> None:
        """`pooling` is the one that the model's file names."""
        self._tokenizer = tokenizer
        self._json_grammars = JsonGrammars()
        self._pooling = pooling
        self._call_format = call_format(templates.with_tools)
        self._syntax = SYNTAXES[self._call_format or CallFormat.JSON]
        self._markers = Markers.of(tokenizer)
        self._harmony = Harmony.of(tokenizer)
        sources = templates.plain + templates.with_tools
        self._template_thinks = bool(self._markers and tokenizer.spelling(self._markers.end).decode() in sources)

    def choices_form(self, lists: Sequence[Sequence[str]], param: str) -> AnswerForm:
        with _blaming(param):
            return AnswerForm(choices=encode_choices(self._tokenizer, lists))

    def embedding_form(self, pooling: Pooling | None) -> AnswerForm:
        if pooling or self._pooling:
            return AnswerForm(pooling=pooling or self._pooling)
        message = """This model's file names no pooling. Give "pooling": "last" or "mean", as it was trained."""
        if not len(self._tokenizer.appended):
            message += " The file appends no end token either, so end each input with one if the model needs that."
        raise RequestError(message, code="invalid_value", param="pooling")

    def text_form(self, prompts: list[Tokens], answer_format: AnswerFormat | None) -> AnswerForm:
        """Raw text keeps its thinking, unless a grammar has to wait for the end of an open thinking block."""
        if answer_format is None:
            return AnswerForm()
        with _blaming(answer_format.param):
            form = self._text_format(answer_format)
        states = {self._thinking_after(prompt) for prompt in prompts}
        if Thinking.OPEN not in states:
            return form
        if len(states) > 1:
            raise RequestError("Only some prompts end in a thinking block. Send those apart.", param="prompt")
        return replace(form, thinking=Thinking.OPEN.value)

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
        with _blaming("messages"):
            place = self._harmony.after(self._tokenizer, prompt) if self._harmony else None
        with _blaming(answer_format.param if answer_format else "tools"):
            if place is Thinking.FINAL:
                return self._final_channel_form(answer_format, tool_use, self._written(continued_text, prompt))
            if place:
                return self._turn_form(prompt, place, answer_format, tool_use, may_think=not thinking_disabled)
            if tool_use and self._call_format is CallFormat.HARMONY:
                message = "The chat template teaches Harmony's calls, and the model's vocabulary lacks its markers."
                raise PromptError(f"{message} Use the model's own template.", "unsupported_parameter")

        banned: list[int] = []
        if tool_use and tool_use.choice == "none":
            opening = self._tokenizer.special(self._syntax.opening)
            banned = [] if opening is None else [opening]
            tool_use = None
        thinking = self._thinking_after(prompt)
        if continued_text and self._markers:
            thinking = self._markers.within_message(self._tokenizer, prompt)
        if not (continued_text or self._markers) and opens_spelt_block(self._tokenizer, prompt):
            thinking = Thinking.SPELT
        if thinking_forbidden and self._markers and thinking is not Thinking.OPEN:
            banned.append(self._markers.start)
            thinking = None
        written = "" if thinking is Thinking.OPEN else self._written(continued_text, prompt)

        with _blaming(answer_format.param if answer_format else "tools"):
            calling = self._calling(tool_use, answer_format)
            if answer_format and answer_format.choices and tool_use is None:
                space = self._space_before_message(prompt) if not written else ""
                choices = [space + choice for choice in answer_format.choices]
                form = AnswerForm(choices=encode_choices(self._tokenizer, [choices]))
            else:
                form = AnswerForm(grammar=self._message_grammar(answer_format, tool_use, calling, written))
        expects_thinking = self._template_thinks and not thinking_disabled
        if (form.grammar or form.choices) and thinking is Thinking.POSSIBLE and not expects_thinking:
            thinking = None  # The format binds from the first token.
        return replace(form, thinking=thinking.value if thinking else None, calling=calling, banned=banned)

    @cached_property
    def _constraints(self) -> Constraints:
        return Constraints(self._tokenizer, matcher_bytes=0)

    def _final_channel_form(
        self, answer_format: AnswerFormat | None, tool_use: ToolUse | None, written: str
    ) -> AnswerForm:
        """For a prompt that ends in Harmony's final channel, which no call can follow."""
        if tool_use and tool_use.choice == "required":
            raise PromptError("This model cannot call a tool once its answer has begun. Leave out the last message.")
        if answer_format and answer_format.choices:
            return replace(self._text_format(answer_format), thinking=Thinking.FINAL.value)
        grammar = self._message_grammar(answer_format, None, None, written)
        return AnswerForm(grammar=grammar, thinking=Thinking.FINAL.value)

    def _turn_form(
        self,
        prompt: Tokens,
        place: Thinking,
        answer_format: AnswerFormat | None,
        tool_use: ToolUse | None,
        *,
        may_think: bool,
    ) -> AnswerForm:
        """For a prompt in Harmony that leaves the channel to the model. If anything is enforced, so are the headers."""
        assert self._harmony is not None
        forbids_calls = tool_use is not None and tool_use.choice == "none"
        calling = None if forbids_calls else self._calling(tool_use, answer_format)
        form = AnswerForm(thinking=place.value, calling=calling)
        if may_think and not (answer_format or forbids_calls or (calling and calling.enforced)):
            return form

        grammar = Grammar(self._json_grammars)
        turn = HarmonyTurn(self._harmony)
        endings = []
        must_call = tool_use is not None and tool_use.choice == "required"
        if tool_use and calling:
            arguments = {
                function.name: grammar.arguments(function.parameters) if calling.enforced else ANYTHING
                for function in tool_use.functions
            }
            endings.append(turn.call(arguments, with_preamble=not (must_call or answer_format)))
        if answer_format and answer_format.choices and calling is None:
            form = replace(form, choices=encode_choices(self._tokenizer, [answer_format.choices]))
            endings.append(turn.final(""))
        elif not must_call:
            text = _format_expression(grammar, answer_format.structure) if answer_format else ANYTHING
            endings.append(turn.final(text))
        needs_role = self._harmony.is_between_messages(self._tokenizer, prompt)
        lead = turn.lead(needs_role=needs_role, in_analysis=place is Thinking.ANALYSIS, may_think=may_think)
        source = grammar.text([f"{lead} ({' | '.join(endings)})"])
        self._constraints.check(source)
        return replace(form, grammar=source)

    def _text_format(self, answer_format: AnswerFormat) -> AnswerForm:
        if answer_format.choices:
            return AnswerForm(choices=encode_choices(self._tokenizer, [answer_format.choices]))
        grammar = Grammar(self._json_grammars)
        source = grammar.text([_format_expression(grammar, answer_format.structure)])
        self._constraints.check(source)
        return AnswerForm(grammar=source)

    def _space_before_message(self, prompt: Tokens) -> str:
        """Some tokenizers put a space before a text. Their models write one, unless the prompt ends with one."""
        return " " if self._tokenizer.space_prefix and not self._ends_with_space(prompt) else ""

    def _ends_with_space(self, prompt: Tokens) -> bool:
        return self._tokenizer.spelling(int(prompt[-1]))[-1:].isspace()

    def _calling(self, tool_use: ToolUse | None, answer_format: AnswerFormat | None) -> Calling | None:
        if tool_use is None or self._call_format is None:
            return None
        if answer_format and tool_use.choice != "required" and self._call_format is CallFormat.LLAMA:
            message = "This model writes a call as plain JSON, which cannot be told from an answer in a format."
            raise PromptError(f"{message} Leave out the format or the tools.", "unsupported_parameter")
        any_strict = any(function.strict for function in tool_use.functions)
        return Calling(
            format=self._call_format.value,
            tools={function.name: text_parameters(function.parameters) for function in tool_use.functions},
            several=tool_use.parallel,
            enforced=tool_use.choice == "required" or answer_format is not None or any_strict or tool_use.restricted,
        )

    def _message_grammar(
        self, answer_format: AnswerFormat | None, tool_use: ToolUse | None, calling: Calling | None, written: str
    ) -> str | None:
        """Return a grammar that allows the format or the enforced calls, or None if nothing is enforced.

        It binds what follows the `written` text, and goes on with any JSON that this has begun.
        """
        grammar = Grammar(self._json_grammars)
        alternatives = []
        must_call = tool_use is not None and tool_use.choice == "required"
        if tool_use and calling and calling.enforced:
            if _ends_inside_call(written, self._syntax):
                raise PromptError(
                    "A call that the last message has begun cannot be enforced. End the message before it."
                )
            tools = {function.name: (function.parameters, function.strict) for function in tool_use.functions}
            optional = not must_call and answer_format is None
            calls = grammar.calls(CallFormat(calling.format), tools, several=calling.several, optional=optional)
            alternatives.append(calls)
        if answer_format and not must_call:
            alternatives.insert(0, _format_expression(grammar, answer_format.structure))
        if not alternatives:
            return None
        source = grammar.text(alternatives, optional_space=self._tokenizer.space_prefix and not written)
        wants_json = answer_format is not None and answer_format.structure.json_ is not None and not must_call
        if wants_json and written.startswith(("{", "[")):
            source = continuing(source, written)
        self._constraints.check(source)
        return source

    def _written(self, continued_text: str, prompt: Tokens) -> str:
        """Return what a continued message says after its thinking, as it stands at the end of the prompt."""
        if not continued_text:
            return ""
        text = continued_text.lstrip()
        if self._markers and not text.startswith(("{", "[")):
            end_marker = self._tokenizer.spelling(self._markers.end).decode()
            text = text.split(end_marker, 1)[-1].lstrip()
        # The template may have trimmed it.
        return text if self._ends_with_space(prompt) else text.rstrip(string.whitespace)

    def _thinking_after(self, prompt: Tokens) -> Thinking | None:
        return self._markers.after(self._tokenizer, prompt) if self._markers else None


def _ends_inside_call(written: str, syntax: Syntax) -> bool:
    if not syntax.opening:  # A call must then be the whole message.
        return bool(written)
    _, opening, rest = written.rpartition(syntax.opening)
    return bool(opening) and not (syntax.closing and syntax.closing in rest)


def _format_expression(grammar: Grammar, structure: StructuredOutputs) -> str:
    if structure.choice:
        return grammar.choice(structure.choice)
    if structure.regex:
        return grammar.regex(structure.regex)
    return grammar.json(structure.json_ or {})


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    """Turn the engine's PromptError into a RequestError that names the request's option."""
    try:
        yield
    except PromptError as error:
        raise RequestError(f"Invalid '{param}'. {error}", code=error.code, param=param) from None
