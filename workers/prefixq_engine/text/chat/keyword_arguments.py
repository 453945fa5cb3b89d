"""Rewrites arguments with bare keys as JSON: Gemma's `{zip:<|"|>0150<|"|>}`, and Python's `(zip='0150')`."""

import ast
import json
import re

from prefixq_engine.text.call_formats import GEMMA_QUOTE

_QUOTE = re.escape(GEMMA_QUOTE)
PIECE = re.compile(
    rf"""\s*(?:
        {_QUOTE}(?P<bare_text>.*?){_QUOTE}
        | (?P<json_text>"(?:[^"\\]|\\.)*+")
        | '(?P<python_text>(?:[^'\\]|\\.)*+)'
        | (?P<open>[(\[{{])
        | (?P<close>[)\]}}])
        | (?P<key>[^,:=()\[\]{{}}"'<]++)[:=]
        | (?P<word>[\w.+-]+|[,:])
    )""",
    re.DOTALL | re.VERBOSE,
)
JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
PYTHON_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4})""")


def as_json(text: str, start: int) -> tuple[str, int]:
    """Takes the position of the arguments' opening bracket. Returns their JSON, and the position after them.

    Values may be JSON already. Raises ValueError if the brackets never close; the JSON may still be malformed.
    """
    pieces: list[str] = []
    depth = 0
    position = start
    while piece := PIECE.match(text, position):
        position = piece.end()
        kind = piece.lastgroup or ""
        depth += (kind == "open") - (kind == "close")
        if depth == 0:
            return "{" + " ".join(pieces[1:]) + "}", position
        pieces.append(_piece_as_json(kind, piece[kind]))
    raise ValueError("the arguments do not end")


def _piece_as_json(kind: str, text: str) -> str:
    if kind == "bare_text":
        return json.dumps(text)
    if kind == "python_text":
        return json.dumps(PYTHON_ESCAPE.sub(lambda escape: ast.literal_eval(f"'{escape[0]}'"), text))
    if kind == "key":
        return json.dumps(text.strip()) + ":"
    return JSON_WORDS.get(text, text)
