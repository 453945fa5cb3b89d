"""What is asked about each row of a table, and which columns the answers are to fill."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from prefixq.batches.errors import OptionError
from prefixq.batches.tables.cells import cell_text
from prefixq.protocol.errors import quoted
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import MAX_WEIGHED_CHOICES

MAX_QUESTIONS = 400
MAX_NAME = 100
NAME_SEPARATOR = ":"
"""In a custom_id, between the row's id and the question's name."""
KINDS: Mapping[str, type] = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list}


@dataclass(frozen=True, kw_only=True)
class Question:
    name: str | None = None
    """None if the prompt is the only question."""
    text: str = ""
    """A template that follows the prompt."""
    choices: tuple[Any, ...] | None = None
    """Strings, numbers or booleans. The model writes their text, and the answer's cell gets the value."""
    schema: Json | None = None

    @cached_property
    def choice_by_text(self) -> dict[str, Any]:
        return {cell_text(choice): choice for choice in self.choices or ()}

    @cached_property
    def properties(self) -> dict[str, type | None]:
        """The schema's top-level properties, each with the kind of its values if the schema names one."""
        if self.schema is None:
            return {}
        return {name: self._kind(schema) for name, schema in self._properties(self.schema).items()}

    def custom_id(self, row_id: str) -> str:
        return row_id if self.name is None else f"{row_id}{NAME_SEPARATOR}{self.name}"

    def _properties(self, schema: Any, depth: int = 0) -> Json:
        """Those of all its branches count, since an answer may have any of them."""
        schema = self._referred(schema)
        own = schema.get("properties")
        properties = dict(own) if isinstance(own, dict) else {}
        for keyword in ("allOf", "anyOf", "oneOf"):
            if depth < 2 and isinstance(schema.get(keyword), list):
                for branch in schema[keyword]:
                    properties = properties | self._properties(branch, depth + 1)
        return properties

    def _kind(self, schema: Any) -> type | None:
        schema = self._referred(schema)
        branches = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else [schema]
        names: list[Any] = []
        for branch in branches:
            declared = self._referred(branch).get("type")
            names += declared if isinstance(declared, list) else [declared]
        names = [name for name in names if name != "null"]
        return KINDS.get(names[0]) if len(names) == 1 and isinstance(names[0], str) else None

    def _referred(self, schema: Any) -> Json:
        """Follows one `$ref` to a definition of the top-level schema, as pydantic and zod write them."""
        if not isinstance(schema, dict):
            return {}
        target: Any = self.schema
        reference = schema.get("$ref")
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return schema
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return (target if isinstance(target, dict) else {}) | schema


@dataclass(frozen=True, kw_only=True)
class Questionnaire:
    """It travels with a submitted batch as JSON, so its field names must stay."""

    prompt: str = ""
    """The template of each row's user message."""
    system: str | None = None
    """The template of each row's system message."""
    questions: tuple[Question, ...] = (Question(),)
    raw: bool = False
    """The prompt is continued as it is, without a chat template."""
    truncate: bool = False
    """The cells of a row that is too long for the context are cut."""
    probabilities: bool = False
    calibrate: bool = False
    id_column: str | None = None
    """Gives each row's id, which is otherwise its number from 1."""
    answer_column: str | None = None

    @property
    def has_named_questions(self) -> bool:
        return self.questions[0].name is not None

    @property
    def asks_for_columns(self) -> bool:
        """Whether the table is written back even to JSON Lines, which otherwise get OpenAI's output lines."""
        has_schema = any(question.schema is not None for question in self.questions)
        return bool(self.answer_column) or self.probabilities or has_schema or self.has_named_questions

    def weighs(self, question: Question) -> bool:
        """Returns whether this question's choices get probabilities."""
        return self.probabilities and question.choices is not None

    def check(self) -> None:
        """Raises OptionError if its parts do not fit together."""
        if len(self.questions) > MAX_QUESTIONS:
            raise OptionError(f"give at most {MAX_QUESTIONS} questions")
        if self.raw and self.system is not None:
            raise OptionError("--raw has no system message; put that text at the start of --prompt")
        if self.answer_column and self.has_named_questions:
            raise OptionError("each question's column has the question's name, so leave --answer-column out")
        if self.probabilities and not any(map(self.weighs, self.questions)):
            raise OptionError("--probabilities and --calibrate need --choices")
        names = set()
        for question in self.questions:
            if question.name in names:
                raise OptionError(f"two questions are called {quoted(question.name)}; rename one")
            names.add(question.name)
            self._check_question(question)

    def _check_question(self, question: Question) -> None:
        name = question.name
        if name is not None and (not 0 < len(name) <= MAX_NAME or NAME_SEPARATOR in name):
            raise OptionError(f"a question's name must have 1 to {MAX_NAME} characters and no colon: {quoted(name)}")
        if name is not None and not question.text.strip():
            raise OptionError(f"the question {quoted(name)} has no text")
        if question.choices is not None and question.schema is not None:
            raise OptionError("give a question choices or a schema, not both")
        if self.weighs(question) and len(question.choice_by_text) > MAX_WEIGHED_CHOICES:
            raise OptionError(f"--probabilities and --calibrate take at most {MAX_WEIGHED_CHOICES} choices")
        if name is None and question.schema is not None and not question.properties:
            example = '{"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}'
            raise OptionError(f"--schema needs top-level properties, which become the columns, as in {example}")
