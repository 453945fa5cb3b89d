"""How each family of models writes a tool call. Parsing and grammars both go by these declarations."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

NAME = "NAME"
"""Stands for the tool's name in a `Syntax.head`."""
GEMMA_QUOTE = '<|"|>'
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")


class CallFormat(StrEnum):
    """A job's options store the value."""

    JSON = "json"
    XML = "xml"
    LLAMA = "llama"
    MISTRAL = "mistral"
    MISTRAL_LIST = "mistral_list"
    GEMMA = "gemma"
    LFM = "lfm"
    NEMOTRON_LIST = "nemotron_list"
    GRANITE_LIST = "granite_list"
    HARMONY = "harmony"


class Body(Enum):
    """How one call gives its name and its arguments."""

    OBJECT = auto()
    """`{"name": "find", "arguments": {"zip": "0150"}}`"""
    XML = auto()
    """`<function=find><parameter=zip>0150</parameter></function>`, on several lines"""
    NAMED_JSON = auto()
    """`find[ARGS]{"zip": "0150"}`"""
    GEMMA = auto()
    """`call:find{zip:<|"|>0150<|"|>}`"""
    PYTHON = auto()
    """`find(zip="0150")`"""
    ADDRESSED = auto()
    """`to=functions.find {"zip": "0150"}`: a whole message of Harmony, of whose header only the recipient is left"""


@dataclass(frozen=True)
class Syntax:
    signs: tuple[str, ...]
    """A template that spells one of these teaches this format."""
    opening: str
    """If it is empty, a call is the whole answer, and there is only one."""
    body: Body
    head: str
    """What a grammar writes of the body before the arguments."""
    tail: str = ""
    """And after them."""
    closing: str = ""
    listed: bool = False
    """All calls stand in one list, between square brackets. Otherwise each has its own opening and closing."""
    between: str = ""
    """What follows one call's closing before the next one's opening."""
    short_ids: bool = False
    """The template takes only ids of nine letters and digits."""


_OBJECT_HEAD = '{"name": "NAME", "arguments": '
SYNTAXES = {
    CallFormat.HARMONY: Syntax(("<|channel|>commentary",), "", Body.ADDRESSED, " to=functions.NAME"),
    CallFormat.XML: Syntax(
        ("<function=",), "<tool_call>", Body.XML, "\n<function=NAME>\n", "</function>\n", "</tool_call>", between="\n"
    ),
    CallFormat.JSON: Syntax(
        ("<tool_call>",), "<tool_call>", Body.OBJECT, f"\n{_OBJECT_HEAD}", "}\n", "</tool_call>", between="\n"
    ),
    CallFormat.LLAMA: Syntax(
        ('{"name": function name, "parameters": ',), "", Body.OBJECT, '{"name": "NAME", "parameters": ', "}"
    ),
    CallFormat.MISTRAL: Syntax(("[ARGS]",), "[TOOL_CALLS]", Body.NAMED_JSON, "NAME[ARGS]", short_ids=True),
    CallFormat.MISTRAL_LIST: Syntax(
        ("[TOOL_CALLS]",), "[TOOL_CALLS]", Body.OBJECT, _OBJECT_HEAD, "}", listed=True, short_ids=True
    ),
    CallFormat.GEMMA: Syntax(("<|tool_call>",), "<|tool_call>", Body.GEMMA, "call:NAME{", "}", "<tool_call|>"),
    CallFormat.LFM: Syntax(
        ("<|tool_call_start|>", "List of tools: "),
        "<|tool_call_start|>",
        Body.PYTHON,
        "NAME(",
        ")",
        "<|tool_call_end|>",
        listed=True,
    ),
    CallFormat.NEMOTRON_LIST: Syntax(
        ("<TOOLCALL>",), "<TOOLCALL>", Body.OBJECT, _OBJECT_HEAD, "}", "</TOOLCALL>", listed=True
    ),
    CallFormat.GRANITE_LIST: Syntax(
        ("<|tool_call|> followed by a JSON list",), "<|tool_call|>", Body.OBJECT, _OBJECT_HEAD, "}", listed=True
    ),
}
"""The first whose sign a template has is its format."""
CALL_MARKERS = frozenset(
    {GEMMA_QUOTE, "[ARGS]", "[CALL_ID]"}
    | {marker for syntax in SYNTAXES.values() for marker in (syntax.opening, syntax.closing) if marker}
)
"""An answer's text must keep these even if they are control tokens."""
