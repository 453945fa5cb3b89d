"""Turns a request's body into a job's options and tokens, using only what the model's worker published."""

import logging
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from prefixq.protocol.batch_file import Line, read_lines
from prefixq.protocol.endpoints.embeddings import Embeddings
from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.endpoints.registry import ENDPOINTS
from prefixq.protocol.endpoints.truncation import TruncatableRequest
from prefixq.protocol.errors import RequestError
from prefixq.protocol.lengths import LengthLimit
from prefixq.protocol.requests import Options
from prefixq.store import models, prompts, several_prompts
from prefixq.store.database import Database
from prefixq.store.jobs import Prepared
from prefixq.store.results import Result
from prefixq_engine.text.chat.sources import TemplateSources
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.tokens import Tokens, as_tokens, common_length
from prefixq_worker.dispatch.answer_forms import AnswerForms
from prefixq_worker.dispatch.encoder import Encoder

log = logging.getLogger(__name__)

MAX_LOGPROBS = 10_000_000
LISTED_TOKEN_BYTES = 40
"""What a token takes in a Python list. A list itself takes as much as two."""
USUAL_MAX_TOKENS = 1024
"""Stands for the worker's --default-max-tokens when the size of a response is estimated."""


class Prompter:
    """Prepares the requests for one model, from its `ModelInfo.tokenizer`."""

    def __init__(self, metadata: dict[str, Any], context_length: int) -> None:
        templates = TemplateSources.of(metadata)
        self.tokenizer = Tokenizer(metadata)
        self._context = LengthLimit.of_context(context_length)
        self._encoder = Encoder(self.tokenizer, templates, self._context)
        self._forms = AnswerForms(self.tokenizer, templates, metadata.get(models.POOLING))
        self._embeds_only = metadata.get(models.EMBEDS_ONLY, False)

    def read(self, url: str, body: Any, submitted_at: float) -> tuple[Options, Tokens]:
        """Return a request's options, and its prompts as one array. Raises RequestError if it cannot run."""
        endpoint = ENDPOINTS[url]
        if self._embeds_only and url != Embeddings.url:
            message = f"This is an embedding model without an output layer, so it cannot answer {url}."
            message += f" Use {Embeddings.url}, or another model."
            raise RequestError(message, code="invalid_value", param="model")
        request = endpoint.parse(body)
        truncated_characters = 0
        if isinstance(request, TruncatableRequest) and request.truncate:
            count_tokens = partial(self._count_tokens, endpoint, submitted_at)
            request, truncated_characters = request.fitted(self._context.tokens, count_tokens)
        options = request.options()
        encoded = endpoint.prompts(request, self._encoder, submitted_at)
        lengths = [len(prompt) for prompt in encoded]
        if min(lengths) == 0:
            raise RequestError("The prompt is empty. Give at least one token.", code="invalid_prompt")
        _check_logprobs(options, lengths, endpoint.default_max_tokens(USUAL_MAX_TOKENS))
        self._check_logit_bias(options)

        form = endpoint.answer_form(request, encoded, self._forms)
        tokens, layout = several_prompts.joined(encoded)
        options = options.model_copy(update=vars(form) | layout | {"truncated_characters": truncated_characters})
        self._context.room(max(map(options.input_length, range(len(lengths)), lengths)), options.max_tokens)
        return options, tokens

    def read_file(self, file: IO[bytes], failed: dict[str, str]) -> Iterator[tuple[Line, Options, Tokens]]:
        """Yield the lines of a valid batch file that can run. The others' errors go into `failed`, by `custom_id`."""
        now = time.time()
        file.seek(0)
        for line in read_lines(file, None):
            if not isinstance(line, Line):
                continue
            try:
                options, tokens = self.read(line.url, line.body, now)
            except RequestError as error:
                failed[line.custom_id] = str(error)
            else:
                yield line, options, tokens

    def prepare(self, tenant: str, url: str, body: Any, submitted_at: float, *, in_batch: bool) -> Prepared | Result:
        """Return what the job stores, or its failed result. A bad request never raises, so it holds up no other."""
        try:
            options, tokens = self.read(url, body, submitted_at)
            prompt = prompts.pack(tokens.astype(prompts.DTYPE).tobytes(), options.salt(tenant), in_batch=in_batch)
            return Prepared(prompt, options.model_dump(exclude_defaults=True))
        except RequestError as error:
            return Result.failed(error)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # A panic in the tokenizers library is no Exception.
            log.exception("a request could not be prepared")
            return Result.failed(RequestError("The request could not be prepared. The log has the cause.", status=500))

    def chat_ending(self) -> Tokens:
        """Return the tokens that the chat template puts behind a user's last message. There are none without one."""
        try:
            one, other = (self._encoder.encode_chat([{"role": "user", "content": text}], [], {}, 0) for text in "a7")
        except RequestError:
            return as_tokens([])
        return one[len(one) - common_length(one[::-1], other[::-1]) :]

    def _count_tokens(self, endpoint: Endpoint[Any], submitted_at: float, request: TruncatableRequest) -> int:
        """Any number beyond the context stands for a prompt that is refused as too long."""
        try:
            return len(endpoint.prompts(request, self._encoder, submitted_at)[0])
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            return self._context.tokens + 1

    def _check_logit_bias(self, options: Options) -> None:
        last_id = len(self.tokenizer) - 1
        if any(int(token) > last_id for token in options.logit_bias):
            message = f"'logit_bias' has a token id outside this model's 0 to {last_id}."
            raise RequestError(message, code="invalid_value", param="logit_bias")


def stored_bytes(job: Prepared | Result) -> int:
    """Return about how much memory a prepared job takes. Templates and grammars may make it larger than its request."""
    if isinstance(job, Result):
        return 0
    prompt = job.prompt
    choice_tokens = sum(len(choice) + 2 for choices in job.options.get("choices", ()) for choice in choices)
    form_bytes = len(job.options.get("grammar", "")) + LISTED_TOKEN_BYTES * choice_tokens
    return sum(map(len, prompt.chunks.values())) + len(prompt.tail) + form_bytes


def _check_logprobs(options: Options, prompt_lengths: list[int], default_max_tokens: int) -> None:
    """Refuse a response that is too large for the worker to build in memory. The context bounds a single answer."""
    answers = len(prompt_lengths) * options.n
    if options.top_logprobs is None or answers == 1:
        return
    max_tokens = default_max_tokens if options.max_tokens is None else options.max_tokens
    echoed_tokens = options.n * sum(prompt_lengths) if options.echo else 0
    entries = (echoed_tokens + answers * max_tokens) * (options.top_logprobs + 1)
    if entries > MAX_LOGPROBS:
        message = f"The response could hold {entries:,} logprobs, and the most is {MAX_LOGPROBS:,}."
        fix = "Lower 'n', 'max_tokens' or the alternatives for each token, or split the request."
        raise RequestError(f"{message} {fix}", code="invalid_value", param="logprobs")


class Prompters:
    """Gives each published model's `Prompter` by the model's key, and builds it once."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._built: dict[tuple[int, int], Prompter] = {}
        self._building = threading.Lock()

    def __getitem__(self, model_pk: int) -> Prompter:
        with self._database.read() as connection:
            length = models.get(connection, model_pk).context_length  # A worker may have changed it.
        if (model_pk, length) not in self._built:
            self._build(model_pk, length)
        return self._built[model_pk, length]

    def _build(self, model_pk: int, length: int) -> None:
        with self._building:
            if (model_pk, length) in self._built:
                return
            with self._database.read() as connection:
                metadata = models.tokenizer_metadata(connection, model_pk)
            self._built[model_pk, length] = Prompter(metadata, length)
