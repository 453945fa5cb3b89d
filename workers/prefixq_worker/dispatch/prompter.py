"""From a request's body to tokens, using only what the model's worker published."""

import logging
import time
from collections.abc import Iterator
from datetime import datetime
from typing import IO, Any

import numpy as np

from prefixq.protocol.batch_file import Line, read_lines
from prefixq.protocol.errors import RequestError
from prefixq.protocol.lengths import COMPLETION_MAX_TOKENS, LengthLimit
from prefixq.protocol.requests import MAX_LOGPROBS, ChatRequest, CompletionRequest, Options, parse_request
from prefixq.store import models, prompts
from prefixq.store.database import Database
from prefixq.store.jobs import Prepared
from prefixq.store.results import Result
from prefixq_engine.errors import PromptError
from prefixq_engine.text.chat_template import ChatTemplate
from prefixq_engine.text.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens, as_tokens
from prefixq_worker.dispatch.answer_form import AnswerForms

log = logging.getLogger(__name__)

USUAL_CHAT_TOKENS = 1024
"""Stands for the worker's --default-max-tokens."""


class Prompter:
    def __init__(self, metadata: dict[str, Any], context_length: int) -> None:
        self.tokenizer = Tokenizer(metadata)
        self._template = ChatTemplate(metadata.get("tokenizer.chat_template"), self.tokenizer.marker_texts)
        self._forms = AnswerForms(self.tokenizer, metadata.get("tokenizer.chat_template") or "")
        self._context = LengthLimit.of_context(context_length)

    def read(self, url: str, body: Any, submitted_at: float) -> tuple[Options, Tokens]:
        """Several prompts are laid end to end. Raises RequestError."""
        request = parse_request(url, body)
        try:
            options, prompts = request.options(), self._prompts(request, submitted_at)
            if not all(map(len, prompts)):
                raise PromptError("The prompt is empty. Give at least one token.")
        except PromptError as error:
            raise RequestError(str(error), code=error.code) from None
        self._context.room(max(map(len, prompts)), options.max_tokens)
        _check_logprobs(options, prompts, chat=isinstance(request, ChatRequest))
        if any(int(token) >= len(self.tokenizer) for token in options.logit_bias):
            message = f"'logit_bias' has a token id outside this model's 0 to {len(self.tokenizer) - 1}."
            raise RequestError(message, code="invalid_value", param="logit_bias")
        form = self._forms.of(request, prompts)
        if len(prompts) == 1:
            return options.model_copy(update=form), prompts[0]
        return options.model_copy(update=form | {"prompt_lengths": list(map(len, prompts))}), np.concatenate(prompts)

    def read_file(self, file: IO[bytes], failed: dict[str, str]) -> Iterator[tuple[Line, Options, Tokens]]:
        """The good lines of a valid batch file. The others' errors go into `failed`, by `custom_id`."""
        now = time.time()
        file.seek(0)
        for line in read_lines(file, None):
            if isinstance(line, Line):
                try:
                    yield line, *self.read(line.url, line.body, now)
                except RequestError as error:
                    failed[line.custom_id] = str(error)

    def prepare(self, tenant: str, url: str, body: Any, submitted_at: float, *, in_batch: bool) -> Prepared | Result:
        """Whatever is wrong with one request becomes its result, so it never holds up the others."""
        try:
            options, tokens = self.read(url, body, submitted_at)
            prompt = prompts.pack(tokens.astype("<i4").tobytes(), options.salt(tenant), in_batch=in_batch)
            return Prepared(prompt, options.model_dump(exclude_defaults=True))
        except RequestError as error:
            return Result.failed(error)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in the tokenizers library is no Exception.
            log.exception("a request could not be prepared")
            return Result.failed(RequestError("The request could not be prepared. The log has the cause.", status=500))

    def _prompts(self, request: ChatRequest | CompletionRequest, submitted_at: float) -> list[Tokens]:
        if isinstance(request, CompletionRequest):
            return [self._encode(each) if isinstance(each, str) else self._as_given(each) for each in request.prompts]
        self._forms.check_tools(request)
        messages = [message.model_dump(exclude_unset=True) for message in request.messages]
        tools = {"tools": [tool.model_dump(exclude_unset=True) for tool in request.tools]} if request.tools else {}
        now = datetime.fromtimestamp(submitted_at).astimezone()
        return [self._encode(self._template.render(messages, now, request.chat_template_kwargs | tools))]

    def _as_given(self, ids: list[int]) -> Tokens:
        if ids and not 0 <= min(ids) <= max(ids) < len(self.tokenizer):
            raise PromptError(f"The prompt has a token id outside this model's 0 to {len(self.tokenizer) - 1}.")
        return as_tokens(ids)

    def _encode(self, text: str) -> Tokens:
        if (fewest := self.tokenizer.fewest_tokens(text)) > self._context.tokens:
            raise self._context.exceeded(f"more than {fewest:,}")
        return self.tokenizer.encode(text)


def _check_logprobs(options: Options, prompts: list[Tokens], *, chat: bool) -> None:
    """The worker builds a response whole. One choice is bounded by the context."""
    if options.top_logprobs is None or len(prompts) * options.n == 1:
        return
    default = USUAL_CHAT_TOKENS if chat else COMPLETION_MAX_TOKENS
    answer = default if options.max_tokens is None else options.max_tokens
    tokens = options.n * sum(len(prompt) * bool(options.echo) + answer for prompt in prompts)
    if (entries := tokens * (options.top_logprobs + 1)) > MAX_LOGPROBS:
        message = f"The response could hold {entries:,} logprobs, and the most is {MAX_LOGPROBS:,}."
        fix = "Lower 'n', 'max_tokens' or the alternatives for each token, or split the request."
        raise RequestError(f"{message} {fix}", code="invalid_value", param="logprobs")


class Prompters:
    """Builds each model's tokenizer once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._built: dict[tuple[int, int], Prompter] = {}

    def __getitem__(self, model_pk: int) -> Prompter:
        with self._database.read() as connection:
            length = models.get(connection, model_pk).context_length  # A worker may have changed it.
            if (model_pk, length) not in self._built:
                self._built[model_pk, length] = Prompter(models.tokenizer_metadata(connection, model_pk), length)
        return self._built[model_pk, length]
