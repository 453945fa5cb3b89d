"""What is changed in every request of a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prefixq.protocol.batch_file import Line
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.registry import ENDPOINTS

STRONGER_LIMITS = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens"),
    "max_completion_tokens": ("max_output_tokens",),
}
"""For each spelling of an answer's length, those that would take precedence over it."""


@dataclass(frozen=True, kw_only=True)
class RequestChanges:
    """What is changed in the body of every request."""

    body: Mapping[str, Any] = field(default_factory=dict)
    """Fields that replace the request's own."""
    choices: Sequence[str] | None = None
    """The only answers allowed."""
    no_thinking: bool = False
    """Asks a chat's template for no thinking."""
    reuse_answers: bool = False
    """Asks for stored answers, unless a request says `"reuse_answers": false` itself."""
    model: str | None = None

    def __bool__(self) -> bool:
        """Returns whether anything is changed."""
        return bool(self._fields()) or self.no_thinking or self.reuse_answers

    def applied_to(self, line: Line) -> Any:
        """Returns a changed copy of the line's body, without the changes that mean nothing to its endpoint.

        A body that is no object is returned as it is, and fails its own line later.
        """
        if not isinstance(line.body, dict):
            return line.body
        endpoint = ENDPOINTS[line.url]
        fields = {name: value for name, value in self._fields().items() if _applies(name, endpoint)}
        changed = dict(line.body)
        for limit, stronger_limits in STRONGER_LIMITS.items():
            if limit in fields:
                changed = {name: value for name, value in changed.items() if name not in stronger_limits}
        changed |= fields
        if self.reuse_answers and changed.get("reuse_answers") is None:
            changed["reuse_answers"] = True
        variables = changed.get("chat_template_kwargs") or {}
        if self.no_thinking and endpoint.takes("chat_template_kwargs") and isinstance(variables, dict):
            changed["chat_template_kwargs"] = variables | {"enable_thinking": False}
        return changed

    def _fields(self) -> dict[str, Any]:
        fields = dict(self.body)
        if self.choices is not None:
            fields["structured_outputs"] = {"choice": list(self.choices)}
        if self.model:
            fields["model"] = self.model
        return fields


def _applies(option: str, endpoint: Endpoint[Any]) -> bool:
    """An endpoint that writes no text is spared the options for text. A misspelt option still fails its line."""
    if endpoint.writes_text or endpoint.takes(option):
        return True
    return not any(other.writes_text and other.takes(option) for other in ENDPOINTS.values())
