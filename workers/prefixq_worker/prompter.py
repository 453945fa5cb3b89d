"""From a request's body to tokens, using only what the model's worker published."""

import logging
from datetime import datetime
from typing import Any

from prefixq.protocol.errors import RequestError
from prefixq.protocol.requests import ChatRequest, CompletionRequest, parse_request
from prefixq.store import models, prompts
from prefixq.store.columns import Record
from prefixq.store.database import Database
from prefixq.store.jobs import Prepared
from prefixq.store.results import Result
from prefixq_engine.errors import PromptError
from prefixq_engine.text.chat_template import ChatTemplate
from prefixq_engine.text.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens, as_tokens
from prefixq_worker.lengths import LengthLimit

log = logging.getLogger(__name__)


class Prompter:
    def __init__(self, model: Record, metadata: dict[str, Any]) -> None:
        self.model = model
        self._tokenizer = Tokenizer(metadata)
        self._template = ChatTemplate(metadata.get("tokenizer.chat_template"), self._tokenizer.marker_texts)
        self._context = LengthLimit.of_context(model.context_length)

    def prepare(self, url: str, body: Any, submitted_at: float, *, in_batch: bool) -> Prepared | Result:
        """Whatever is wrong with one request becomes its result, so it never holds up the others."""
        try:
            request = parse_request(url, body)
            options = request.options()
            tokens = self._tokens(request, submitted_at)
            self._context.room(len(tokens), options.max_tokens)
            prompt = prompts.pack(tokens.astype("<i4").tobytes(), options.salt, in_batch=in_batch)
            return Prepared(prompt, options.model_dump(exclude_defaults=True))
        except PromptError as error:
            return Result.failed(RequestError(str(error), code=error.code))
        except RequestError as error:
            return Result.failed(error)
        except Exception:
            log.exception("a request could not be prepared")
            return Result.failed(RequestError("The request could not be prepared. The log has the cause.", status=500))

    def _tokens(self, request: ChatRequest | CompletionRequest, submitted_at: float) -> Tokens:
        if isinstance(request, ChatRequest):
            messages = [message.model_dump(exclude_unset=True) for message in request.messages]
            now = datetime.fromtimestamp(submitted_at).astimezone()
            tokens = self._encode(self._template.render(messages, now, request.chat_template_kwargs))
        elif isinstance(request.prompt, str):
            tokens = self._encode(request.prompt)
        elif request.prompt and not 0 <= min(request.prompt) <= max(request.prompt) < len(self._tokenizer):
            raise PromptError(f"The prompt has a token id outside this model's 0 to {len(self._tokenizer) - 1}.")
        else:
            tokens = as_tokens(request.prompt)
        if not len(tokens):
            raise PromptError("The prompt is empty. Give at least one token.")
        return tokens

    def _encode(self, text: str) -> Tokens:
        if (fewest := self._tokenizer.fewest_tokens(text)) > self._context.tokens:
            raise self._context.exceeded(f"more than {fewest:,}")
        return self._tokenizer.encode(text)


class Prompters:
    """Builds each model's tokenizer once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._built: dict[int, Prompter] = {}

    def __getitem__(self, model_pk: int) -> Prompter:
        if model_pk not in self._built:
            with self._database.read() as connection:
                model, metadata = models.get(connection, model_pk), models.tokenizer_metadata(connection, model_pk)
            self._built[model_pk] = Prompter(model, metadata)
        return self._built[model_pk]
