"""From what a request says about its answer's form to what the engine must enforce, and the worker read."""

from functools import cached_property
from typing import Any

from prefixq.protocol.errors import RequestError
from prefixq.protocol.formats import NamedTool, StructuredOutputs
from prefixq.protocol.requests import Calling, ChatRequest, CompletionRequest
from prefixq_engine.errors import PromptError
from prefixq_engine.text.constraint import Constraints
from prefixq_engine.text.grammar import Grammar
from prefixq_engine.text.parameters import text_parameters
from prefixq_engine.text.thinking import Markers, Thinking
from prefixq_engine.text.tokenizer import Tokenizer
from prefixq_engine.text.tool_calls import OPENING, call_format
from prefixq_engine.tokens import Tokens


class AnswerForms:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self._markers = Markers.of(tokenizer)
        self._knows_thinking = bool(self._markers and tokenizer.spelling(self._markers.end).decode() in template)
        self._call_format = call_format(template)

    def check_tools(self, request: ChatRequest) -> None:
        if request.tools and self._call_format is None:
            message = "'tools' is not supported for this model: its template has neither of Qwen's formats of calls."
            raise RequestError(f"{message} Use 'response_format'.", code="unsupported_parameter", param="tools")

    def of(self, request: ChatRequest | CompletionRequest, prompts: list[Tokens]) -> dict[str, Any]:
        """The fields of `Options` that say it. Raises RequestError."""
        chat, structure = isinstance(request, ChatRequest), request.structure()
        param = "structured_outputs" if request.structured_outputs else "response_format" if structure else "tools"
        grammar, form = Grammar(), dict[str, Any]()
        try:
            calls, only_calls = self._tools(request, grammar, form) if isinstance(request, ChatRequest) else ([], False)
            answers = [_structured(grammar, structure)] if structure and not only_calls else []
            if answers or calls:
                form["grammar"] = grammar.text(answers + calls, optional_space=chat and self._tokenizer.space_prefix)
                self._constraints.check(form["grammar"])
        except PromptError as error:
            raise RequestError(f"Invalid '{param}'. {error}", code=error.code, param=param) from None
        return form | {"thinking": self._thinking(request, prompts, bound="grammar" in form)}

    @cached_property
    def _constraints(self) -> Constraints:
        return Constraints(self._tokenizer)

    def _tools(self, request: ChatRequest, grammar: Grammar, form: dict[str, Any]) -> tuple[list[str], bool]:
        """Returns the expression of the calls, if they are to be enforced, and whether there must be a call."""
        choice, style = request.tool_choice, self._call_format
        if not request.tools or style is None:
            return [], False
        if choice == "none":
            form["banned"] = [token for token in [self._tokenizer.special(OPENING)] if token is not None]
            return [], False
        named = choice.function.name if isinstance(choice, NamedTool) else None
        functions = [tool.function for tool in request.tools if named in (None, tool.function.name)]
        several, forced = request.parallel_tool_calls and not named, choice != "auto"
        texts = {function.name: text_parameters(function.parameters) for function in functions}
        enforced = bool(forced or request.structure() or any(function.strict for function in functions))
        form["calling"] = Calling(format=style.value, tools=texts, several=several, enforced=enforced)
        if not enforced:
            return [], False
        tools = {function.name: (function.parameters, function.strict) for function in functions}
        return [grammar.calls(style, tools, several=several, optional=not (forced or request.structure()))], forced

    def _thinking(self, request: ChatRequest | CompletionRequest, prompts: list[Tokens], *, bound: bool) -> str | None:
        """A raw completion keeps its thinking in its text, unless a grammar has to wait for the end of it."""
        states = {self._markers.after(self._tokenizer, prompt) if self._markers else None for prompt in prompts}
        if not isinstance(request, ChatRequest):
            if bound and Thinking.OPEN in states and len(states) > 1:
                raise RequestError("Only some prompts end in a thinking block. Send those apart.", param="prompt")
            return Thinking.OPEN.value if bound and Thinking.OPEN in states else None
        state, unwanted = states.pop(), request.chat_template_kwargs.get("enable_thinking") is False
        if bound and state is Thinking.POSSIBLE and (unwanted or not self._knows_thinking):
            return None
        return state and state.value


def _structured(grammar: Grammar, structure: StructuredOutputs) -> str:
    if structure.choice:
        return grammar.choice(structure.choice)
    return grammar.regex(structure.regex) if structure.regex else grammar.json(structure.json_ or {})
