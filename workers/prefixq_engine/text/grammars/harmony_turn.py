"""The grammar of a turn in Harmony: its headers and its analysis, around a format or a call."""

from collections.abc import Mapping

from prefixq_engine.text.call_formats import NAME, SYNTAXES, CallFormat
from prefixq_engine.text.chat.harmony import ANALYSIS, COMMENTARY, FINAL, ROLE, Harmony
from prefixq_engine.text.grammars.grammar import ANYTHING
from prefixq_engine.text.grammars.lark_rules import literal


class HarmonyTurn:
    """Each method returns a Lark expression. It names markers by their ids, so that no text can stand for one."""

    def __init__(self, harmony: Harmony) -> None:
        self._channel = f"<[{harmony.channel}]>"
        self._message = f"<[{harmony.message}]>"
        self._constrain = f"<[{harmony.constrain}]>"
        self._role = f"<[{harmony.start}]> {literal(ROLE)}"
        self._rest_of_message = f"{ANYTHING} <[{harmony.end}]> {self._role}"

    def lead(self, *, needs_role: bool, in_analysis: bool, may_think: bool) -> str:
        """What takes a prompt to the end of the role of the message that holds the answer or the call."""
        if in_analysis:
            return self._rest_of_message
        role = self._role if needs_role else ""
        analysis = f"({self._header(ANALYSIS)} {self._rest_of_message})?" if may_think else ""
        return f"{role} {analysis}"

    def final(self, text: str) -> str:
        return f"{self._header(FINAL)} {text}"

    def call(self, arguments: Mapping[str, str], *, with_preamble: bool) -> str:
        """A call of one tool. Takes an expression for each tool's arguments, by its name."""
        commentary = f"{self._channel} {literal(COMMENTARY)}"
        content_type = f'(" "? {self._constrain} "json" | " json")?'
        calls = []
        for name, expression in arguments.items():
            recipient = literal(SYNTAXES[CallFormat.HARMONY].head.replace(NAME, name))
            header = f"({commentary} {recipient} | {recipient} {commentary}) {content_type}"
            calls.append(f"{header} {self._message} {expression}")
        preamble = f"({self._header(COMMENTARY)} {self._rest_of_message})?" if with_preamble else ""
        return f"{preamble} ({' | '.join(calls)})"

    def _header(self, channel: str) -> str:
        return f"{self._channel} {literal(channel)} {self._message}"
