"""The three kinds of question of /v1/decisions: how each is worded for the model, and how its answer is written."""

import json
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator

from prefixq.protocol.endpoints.input_items import Text, as_text
from prefixq.protocol.errors import quoted
from prefixq.protocol.objects import Json
from prefixq.protocol.requests import MAX_WEIGHED_CHOICES
from prefixq.protocol.shape import Shape, example
from prefixq.protocol.variants import by_type

MAX_OPTION = 4096
"""In characters."""
QUESTION_START = "Question:"
ANSWER_START = "Answer:"
"""The model is shown these, and a space follows each. `benchmarks.decisions` measures other wordings."""


class _Question(Shape):
    name: str | None = None
    instructions: Text

    @field_validator("instructions")
    @classmethod
    def _not_blank(cls, instructions: Text) -> Text:
        if not as_text(instructions).strip():
            raise ValueError("write the question")
        return instructions

    @abstractmethod
    def wording(self) -> str:
        """Return what the model reads after `QUESTION_START`."""

    @abstractmethod
    def option_texts(self) -> list[str]:
        """Return what the model may say after `ANSWER_START`. They are distinct."""

    @abstractmethod
    def summary(self) -> Json:
        """Return what `answer` needs to know of it."""

    def names_options(self, system_text: str) -> bool:
        """Return whether every option stands in its wording or in the system's messages, in any case."""
        shown = f"{system_text}\n{self.wording()}".casefold()
        return all(text.casefold() in shown for text in self.option_texts())

    def _asked(self) -> str:
        return as_text(self.instructions).strip()


class Predicate(_Question):
    type: Literal["predicate"]

    def wording(self) -> str:
        return f"{self._asked()}\nYes or no?"

    def option_texts(self) -> list[str]:
        return ["Yes", "No"]

    def summary(self) -> Json:
        return {"type": self.type, "name": self.name}


class Option(Shape):
    value: str | bool
    description: str = ""

    @field_validator("value", mode="before")
    @classmethod
    def _text_or_boolean(cls, value: Any) -> Any:
        if not isinstance(value, str | bool):
            raise ValueError("give a string or a boolean")
        if isinstance(value, str) and len(value) > MAX_OPTION:
            raise ValueError(f"give at most {MAX_OPTION:,} characters")
        return value


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: list[Option] = Field(min_length=2, max_length=MAX_WEIGHED_CHOICES, fail_fast=True)

    @field_validator("choices")
    @classmethod
    def _distinct(cls, choices: list[Option]) -> list[Option]:
        _check_distinct([choice.value for choice in choices])
        return choices

    def wording(self) -> str:
        descriptions = [choice.description for choice in self.choices]
        if not any(descriptions):
            return self._asked()
        return f"{self._asked()}\nOptions:\n{_listed(self.option_texts(), descriptions)}"

    def option_texts(self) -> list[str]:
        return _spelt([choice.value for choice in self.choices])

    def summary(self) -> Json:
        return {"type": self.type, "name": self.name, "options": [choice.value for choice in self.choices]}


class Level(Shape):
    label: str = Field(max_length=MAX_OPTION)
    description: str = ""


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=2, max_length=MAX_WEIGHED_CHOICES, fail_fast=True)

    @field_validator("levels")
    @classmethod
    def _distinct(cls, levels: list[Level]) -> list[Level]:
        _check_distinct([level.label for level in levels])
        return levels

    def wording(self) -> str:
        descriptions = [level.description for level in self.levels]
        return f"{self._asked()}\nLevels, in order:\n{_listed(self.option_texts(), descriptions)}"

    def option_texts(self) -> list[str]:
        return _spelt([level.label for level in self.levels])

    def summary(self) -> Json:
        return {"type": self.type, "name": self.name, "options": [level.label for level in self.levels]}


_KINDS: dict[str, type[Shape]] = {"predicate": Predicate, "choice": ChoiceQuestion, "score": ScoreQuestion}
Question = Annotated[
    Predicate | ChoiceQuestion | ScoreQuestion, by_type(_KINDS, "write 'predicate', 'choice' or 'score'")
]


class PredicateAnswer(BaseModel):
    type: Literal["predicate"]
    name: str | None
    probability: float = example(0.93, "That it is true.")


class OptionProbability(BaseModel):
    value: str | bool = example("billing")
    probability: float = example(0.93)


class ChoiceAnswer(BaseModel):
    type: Literal["choice"]
    name: str | None
    choice: str | bool = example("billing", "The likeliest.")
    confidence: float = example(0.93, "Its probability.")
    probabilities: list[OptionProbability]


class LevelProbability(BaseModel):
    label: str = example("high")
    value: int = example(2, "Its place among the levels, from 0.")
    probability: float = example(0.93)


class ScoreAnswer(BaseModel):
    type: Literal["score"]
    name: str | None
    score: float = example(1.9, "The mean of the levels' values, weighted by their probabilities.")
    confidence: float = example(0.93, "The likeliest level's probability.")
    probabilities: list[LevelProbability]


def answer(summary: Json, logprobs: Sequence[float]) -> Json:
    """Take a question's `summary`, and the logprob of each of its `option_texts`."""
    probabilities = [math.exp(logprob) for logprob in logprobs]
    named = {"type": summary["type"], "name": summary["name"]}
    if summary["type"] == "predicate":
        return named | {"probability": probabilities[0]}

    confidence = max(probabilities)
    weighed = list(zip(summary["options"], probabilities, strict=True))
    if summary["type"] == "choice":
        entries = [{"value": value, "probability": probability} for value, probability in weighed]
        choice = summary["options"][probabilities.index(confidence)]
        return named | {"choice": choice, "confidence": confidence, "probabilities": entries}

    entries = [{"label": label, "value": place, "probability": each} for place, (label, each) in enumerate(weighed)]
    score = math.fsum(place * probability for place, probability in enumerate(probabilities))
    return named | {"score": score, "confidence": confidence, "probabilities": entries}


def _check_distinct(values: Sequence[str | bool]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ValueError(f"{quoted(value)} stands twice; remove one")
        seen.add(value)


def _spelt(values: Sequence[str | bool]) -> list[str]:
    """Return the values as plain text or, if that would not tell them apart, as JSON."""
    as_json = [json.dumps(value, ensure_ascii=False) for value in values]
    plain = [value.strip() if isinstance(value, str) else text for value, text in zip(values, as_json, strict=True)]
    return plain if all(plain) and len(set(plain)) == len(plain) else as_json


def _listed(texts: Sequence[str], descriptions: Sequence[str]) -> str:
    pairs = zip(texts, descriptions, strict=True)
    return "\n".join(f"- {text}: {description.strip()}" if description else f"- {text}" for text, description in pairs)
