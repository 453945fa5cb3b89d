"""/v1/decisions: questions about one input, and a probability for each of their options. Nothing is generated."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

from pydantic import BaseModel, Field

from prefixq.protocol.endpoints import questions
from prefixq.protocol.endpoints.answers import (
    AnswerDecoder,
    FinishedJob,
    InputOutputUsage,
    ReusingJob,
    input_output_usage,
    reused_input_output_usage,
)
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.input_items import Input, as_messages
from prefixq.protocol.endpoints.prompts import AnswerForm, FormCompiler, PromptEncoder, Tokens, within_total
from prefixq.protocol.endpoints.questions import (
    ANSWER_START,
    QUESTION_START,
    ChoiceAnswer,
    PredicateAnswer,
    Question,
    ScoreAnswer,
)
from prefixq.protocol.objects import Json, system_fingerprint
from prefixq.protocol.requests import ModelRequest, Options
from prefixq.protocol.shape import example

MAX_QUESTIONS = 400


class DecisionRequest(ModelRequest):
    input: Input
    questions: list[Question] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)

    def options(self) -> Options:
        summaries = [question.summary() for question in self.questions]
        return self._options(max_tokens=0, temperature=0.0, weigh_choices=True, for_response={"questions": summaries})


class Decision(BaseModel):
    model: str = example("SmolLM2-360M-Instruct")
    system_fingerprint: str = example("fp_5f1c0e9b7a2d4c63")
    numerics: str = example("v3-float16-avx2", "What decided the probabilities' bits, besides model and request.")
    answers: list[PredicateAnswer | ChoiceAnswer | ScoreAnswer] = Field(description="In the questions' order.")
    usage: InputOutputUsage


class Decisions(Endpoint[DecisionRequest]):
    url = "/v1/decisions"
    name = "decision"
    example = {
        "input": "I was charged twice for one order.",
        "questions": [
            {"type": "predicate", "name": "refund", "instructions": "Does the customer want money back?"},
            {
                "type": "choice",
                "name": "team",
                "instructions": "Which team should answer?",
                "choices": [{"value": "billing"}, {"value": "shipping"}],
            },
        ],
    }
    request_shape = DecisionRequest
    response_shape = Decision

    def prompts(self, request: DecisionRequest, encoder: PromptEncoder, submitted_at: float) -> list[Tokens]:
        """Each question ends the user's last message, so all that is before it is shared."""
        turns = [*_plain_turns(as_messages(request.input)), ("user", QUESTION_START)]
        messages = [
            {"role": role, "content": "\n\n".join(text for _, text in alike if text)}
            for role, alike in groupby(turns, itemgetter(0))
        ]
        wordings = [question.wording() for question in request.questions]
        return within_total(encoder.encode_questions(messages, wordings, ANSWER_START, submitted_at), "questions")

    def answer_form(self, request: DecisionRequest, prompts: list[Tokens], compiler: FormCompiler) -> AnswerForm:
        """A model that has read the options only has to tell them apart. Otherwise all their words count."""
        lists = [[f" {text}" for text in question.option_texts()] for question in request.questions]
        turns = _plain_turns(as_messages(request.input))
        instructions = "\n".join(text for role, text in turns if role in ("system", "developer"))
        unnamed = [
            index for index, question in enumerate(request.questions) if not question.names_options(instructions)
        ]
        return replace(compiler.choices_form(lists, "questions"), weighed_by_mean=unnamed)

    def default_max_tokens(self, model_default: int) -> int:
        return 0

    def response(self, job: FinishedJob, decoder: AnswerDecoder) -> Json:
        asked = zip(job.options.for_response["questions"], job.answers, strict=True)
        return {
            "model": job.model_name,
            "system_fingerprint": system_fingerprint(job.model_fingerprint),
            "numerics": job.numerics,
            "answers": [questions.answer(summary, weighed.choice_logprobs) for summary, weighed in asked],
            "usage": input_output_usage(job.token_counts),
        }

    def reused_response(self, stored: Json, job: ReusingJob) -> Json:
        return stored | {"model": job.model_name, "usage": reused_input_output_usage(stored["usage"]["input_tokens"])}


def _plain_turns(messages: list[Json]) -> Iterator[tuple[str, str]]:
    """Yield roles and texts. Calls and their outputs are evidence here, and many chat templates leave them out."""
    for message in messages:
        if message["role"] == "tool":
            yield "user", f"Output of the call {message['tool_call_id']}: {message['content']}"
            continue
        yield message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            yield "assistant", f"Call {call['id']}: {call['function']['name']}({call['function']['arguments']})"
