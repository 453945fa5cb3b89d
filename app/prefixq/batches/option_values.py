"""Reads an option's value from the text in which a command line gives it, or checks the one that Python gives.

Each function raises OptionError.
"""

import io
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from prefixq.batches.errors import OptionError
from prefixq.batches.questions import Question
from prefixq.batches.tables.cells import as_json_value
from prefixq.protocol.errors import quoted
from prefixq.protocol.file_text import BROKEN_GZIP, UTF_8, marked_encoding, open_text
from prefixq.protocol.json_text import parse_json
from prefixq.protocol.objects import Json

MAX_FILE_NAME = 255
QUESTION_FIELDS = ("name", "question", "choices", "schema")
QUESTIONS_EXAMPLE = '{"urgent": {"question": "Is it urgent?", "choices": ["yes", "no"]}}'


def parse_body(given: str | Mapping[str, Any]) -> Json:
    """Returns the JSON object that `--body` is, holds or names."""
    try:
        body = parse_json(text_or_file(given, "--body")) if isinstance(given, str) else as_json_value(given)
    except ValueError as error:
        raise OptionError(f"""--body is not valid JSON: {error}; write it like '{{"max_tokens": 64}}'""") from None
    if not isinstance(body, dict):
        raise OptionError("""--body must be a JSON object, such as '{"max_tokens": 64}'""")
    return body


def parse_choices(given: Any) -> tuple[Any, ...]:
    """Takes a list of values. In text, they stand between commas or in a JSON list, whose numbers stay as spelt."""
    if not isinstance(given, str):
        return _checked_choices(given)
    if not given.lstrip().startswith("["):
        return tuple(choice.strip() for choice in given.split(","))
    try:
        choices = json.loads(given, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        choices = []
    if not choices or not all(isinstance(choice, str) for choice in choices):
        raise OptionError(
            """--choices starts with [, so it must be a JSON list of strings or numbers, such as '["[a]", 2]'"""
        )
    return tuple(choices)


def parse_schema(given: Any) -> Json:
    """Takes a JSON schema, its text, its file, or a pydantic model."""
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else _json_or_file(given, "--schema")
    if not isinstance(schema, Mapping):
        raise OptionError("a schema must be a JSON object")
    return dict(as_json_value(schema))


def parse_asked(given: str | Iterable[str] | Mapping[str, str]) -> list[Question]:
    """Takes NAME=QUESTION, several of those, or the questions by name."""
    if isinstance(given, Mapping):
        return [_question(name, text) for name, text in given.items()]
    questions = []
    for each in [given] if isinstance(given, str) else given:
        name, found, text = each.partition("=")
        if not found:
            raise OptionError(f"--ask {quoted(each)} has no name; write it like --ask 'urgent=Is it urgent?'")
        questions.append(Question(name=name.strip(), text=text_or_file(text.strip(), "--ask")))
    return questions


def parse_questions(given: Any) -> list[Question]:
    """Takes the questions by name, a list of them that each have a `name`, or the JSON or the file of either."""
    questions = _json_or_file(given, "--questions")
    if isinstance(questions, Mapping) and questions:
        return [_question(name, fields) for name, fields in questions.items()]
    if isinstance(questions, list | tuple) and questions and all(isinstance(each, Mapping) for each in questions):
        return [_question(fields.get("name"), fields) for fields in questions]
    raise OptionError(f"--questions must be an object with a question for each name, such as {QUESTIONS_EXAMPLE}")


def text_or_file(value: str, option: str) -> str:
    """Returns the text of the file that "@PATH" names, and any other value as it is.

    A value that starts with "@", holds a space or a brace and names no file is text, such as "@{user} wrote".
    """
    if not value.startswith("@"):
        return value
    name = value[1:]
    looks_like_text = any(character in name for character in " \n{")
    if looks_like_text and not os.path.isfile(name[:MAX_FILE_NAME]):
        return value
    return _file_text(name, option)


def _file_text(name: str, option: str) -> str:
    try:
        file = io.BytesIO(Path(name).expanduser().read_bytes())
        with open_text(file, marked_encoding(file) or UTF_8, newline=None) as text:
            return text.read().rstrip("\n")
    except (UnicodeError, *BROKEN_GZIP):
        raise OptionError(f"{option} cannot be read from {name}: it is not UTF-8") from None
    except OSError as error:
        raise OptionError(f"{option} cannot be read from {name}: {error.strerror}") from None


def _json_or_file(given: Any, option: str) -> Any:
    """Parses JSON text, or the file that a path names. Returns any other value as it is."""
    if not isinstance(given, str | os.PathLike):
        return given
    text = os.fspath(given)
    if not text.lstrip().startswith(("{", "[")):
        text = _file_text(text.removeprefix("@"), option)
    try:
        parse_json(text)
    except ValueError as error:
        raise OptionError(f"{option} is not valid JSON: {error}") from None
    return json.loads(text, object_pairs_hook=lambda pairs: _without_repeats(pairs, option))


def _without_repeats(pairs: list[tuple[str, Any]], option: str) -> Json:
    fields: Json = {}
    for name, value in pairs:
        if name in fields:
            raise OptionError(f"{option} has {quoted(name)} twice in one object; rename or remove one")
        fields[name] = value
    return fields


def _checked_choices(given: Any) -> tuple[Any, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, Mapping | set | frozenset)
    choices = tuple(map(as_json_value, given)) if is_list else ()
    if not choices or not all(isinstance(choice, str | int | float) for choice in choices):
        raise OptionError(f"choices must be a list of strings, numbers or booleans, and not {quoted(given)}")
    return choices


def _question(name: Any, fields: Any) -> Question:
    """Takes a question's text, or an object of `QUESTION_FIELDS`."""
    if isinstance(fields, str):
        fields = {"question": fields}
    if not isinstance(name, str) or not isinstance(fields, Mapping) or not isinstance(fields.get("question"), str):
        raise OptionError(f"""each question needs a name and a "question", as in {QUESTIONS_EXAMPLE}""")
    for field in fields:
        if field not in QUESTION_FIELDS:
            raise OptionError(f"the question {quoted(name)} has {quoted(field)}; it may have 'choices' or 'schema'")
    choices, schema = fields.get("choices"), fields.get("schema")
    if isinstance(schema, str):
        raise OptionError(f"the schema of the question {quoted(name)} must be a JSON object")
    return Question(
        name=name,
        text=fields["question"],
        choices=None if choices is None else parse_choices(choices),
        schema=None if schema is None else parse_schema(schema),
    )
