"""Turns a tokenised job into the engine's requests."""

import math
from typing import Any

from prefixq.protocol.endpoints.endpoint import Endpoint
from prefixq.protocol.lengths import LengthLimit
from prefixq.protocol.requests import Options
from prefixq.store import several_prompts
from prefixq_engine.request import Pooling, Request, Sampling
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.tokens import Tokens


class RequestBuilder:
    """Builds the requests for one engine, and gives each a key that it has never given before."""

    def __init__(self, *, context_length: int, cache_capacity: int, default_max_tokens: int) -> None:
        self._limits = (LengthLimit.of_context(context_length), LengthLimit.of_cache(cache_capacity))
        self._default_max_tokens = default_max_tokens
        self._next_key = 0

    def build(
        self, endpoint: Endpoint[Any], options: Options, tokens: Tokens, tenant: str, priority: int = 0
    ) -> list[Request]:
        """Return a request for each of the job's prompts, in order. Raises RequestError if one is too long."""
        requests = []
        for index, prompt in enumerate(several_prompts.split(options, tokens)):
            request = Request(
                key=self._next_key,
                prompt=prompt,
                max_tokens=self._max_tokens(endpoint, options, options.input_length(index, len(prompt))),
                sampling=_sampling(options),
                stop=tuple(options.stop),
                ignore_eos=options.ignore_eos,
                logprobs=options.top_logprobs,
                priority=priority,
                salt=options.salt(tenant),
                n=options.n,
                grammar=options.grammar,
                thinking=Thinking(options.thinking) if options.thinking else None,
                score_prompt=options.scores_prompt,
                tenant=tenant,
                choices=options.choices_of(index),
                weigh_choices=options.weigh_choices,
                weigh_by_mean=index in options.weighed_by_mean,
                pooling=Pooling(options.pooling) if options.pooling else None,
                dimensions=options.dimensions,
            )
            self._next_key = request.keys.stop
            requests.append(request)
        return requests

    def _max_tokens(self, endpoint: Endpoint[Any], options: Options, prompt_length: int) -> int:
        """A default is cut to the room that there is, and an explicit value that does not fit is refused."""
        room = min(limit.room(prompt_length, options.max_tokens) for limit in self._limits)
        if options.max_tokens is not None:
            return options.max_tokens
        return min(endpoint.default_max_tokens(self._default_max_tokens), room)


def _sampling(options: Options) -> Sampling:
    bias = {int(token): amount for token, amount in options.logit_bias.items()}
    bans = dict.fromkeys(options.banned, -math.inf)
    return Sampling(
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        seed=options.seed,
        logit_bias=bias | bans,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
    )
