"""Fits a chat's messages to a template that takes only some orders of roles, and finds those that it drops."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prefixq_engine.errors import PromptError

Messages = list[dict[str, Any]]
"""Each has a `role`, and its `content` as a string."""
REMEMBERED_SHAPES = 4096


def arrangements(messages: Messages) -> Iterator[Messages]:
    """Yields the messages as they are, and then with one more change each time.

    `developer` becomes `system`, neighbours of one role are merged, and the first system message becomes the user's.
    """
    yield messages
    if any(message["role"] == "developer" for message in messages):
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        yield messages
    merged = _merged(messages)
    if len(merged) < len(messages):
        yield merged
    if merged and merged[0]["role"] == "system":
        yield _merged([merged[0] | {"role": "user"}, *merged[1:]])


def _merged(messages: Messages) -> Messages:
    """A blank line joins the texts. Calls and their results stay apart, since ids pair them."""
    runs: list[Messages] = []
    for message in messages:
        if runs and _is_text(message) and _is_text(runs[-1][-1]) and message["role"] == runs[-1][-1]["role"]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [run[-1] | {"content": "\n\n".join(each["content"] for each in run if each["content"])} for run in runs]


def _is_text(message: Mapping[str, Any]) -> bool:
    return message["role"] != "tool" and "tool_calls" not in message


class DroppedMessages:
    """Finds the messages that one template leaves out of its prompt.

    A template may rightly change a text, so a chat is rendered again with a mark in place of each. That is done once
    for each shape of chat: its roles, its calls and the template's switches.
    """

    def __init__(self) -> None:
        self._mark = str(secrets.randbits(64))
        self._whole_shapes: set[int] = set()

    def check(self, messages: Messages, variables: Mapping[str, Any], render: Callable[[Messages], str]) -> None:
        """Raises PromptError if `render` drops a message. One with calls is kept if they are."""
        roles = tuple((each["role"], bool(each["content"]), len(each.get("tool_calls", ()))) for each in messages)
        switches = tuple((name, bool(value)) for name, value in variables.items())
        shape = hash((roles, switches))
        if shape in self._whole_shapes:
            return
        marked = [_marked(message, f"{self._mark}x{index}x") for index, message in enumerate(messages)]
        _, *after_marks = render(marked).split(f"{self._mark}x")
        shown = {text.partition("x")[0] for text in after_marks}
        for index, message in enumerate(messages):
            if (message["content"] or "tool_calls" in message) and str(index) not in shown:
                place = f"after one from the {messages[index - 1]['role']}" if index else "at the start"
                raise PromptError(
                    f"The model's chat template would leave out the {message['role']} message {place}. "
                    "Move its text into another message, or start the model with another --chat-template.",
                    "chat_template_error",
                )
        if len(self._whole_shapes) >= REMEMBERED_SHAPES:
            self._whole_shapes.clear()
        self._whole_shapes.add(shape)


def _marked(message: dict[str, Any], mark: str) -> dict[str, Any]:
    if "tool_calls" in message:
        calls = [{**call, "function": {**call["function"], "name": mark}} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    return message | {"content": mark} if message["content"] else message
