"""A tokenised job as the engine's requests."""

import math
from collections.abc import Iterable

from prefixq.protocol.lengths import COMPLETION_MAX_TOKENS, LengthLimit
from prefixq.protocol.requests import CHAT, MAX_CHOICES, Options
from prefixq_engine.request import Request, Sampling
from prefixq_engine.text.thinking import Thinking
from prefixq_engine.tokens import Tokens


class Requests:
    def __init__(self, limits: Iterable[LengthLimit], chat_max_tokens: int) -> None:
        self._limits, self._chat_max_tokens = tuple(limits), chat_max_tokens

    def of_job(
        self, number: int, url: str, options: Options, tokens: Tokens, tenant: str, priority: int = 0
    ) -> list[Request]:
        """One for each prompt. The keys of their answers rise in the order of the job's choices; see `job_number`."""
        return [
            self.make(number * MAX_CHOICES + index * options.n, url, options, tokens[span], tenant, priority)
            for index, span in enumerate(options.prompt_spans())
        ]

    def make(self, key: int, url: str, options: Options, prompt: Tokens, tenant: str, priority: int = 0) -> Request:
        """Raises RequestError if it is too long."""
        room = min(limit.room(len(prompt), options.max_tokens) for limit in self._limits)
        default = self._chat_max_tokens if url == CHAT else COMPLETION_MAX_TOKENS
        bias = {int(token): amount for token, amount in options.logit_bias.items()}
        sampling = Sampling(
            options.temperature,
            options.top_k,
            options.top_p,
            options.min_p,
            options.seed,
            bias | dict.fromkeys(options.banned, -math.inf),
            options.repetition_penalty,
            options.presence_penalty,
            options.frequency_penalty,
        )
        return Request(
            key=key,
            prompt=prompt,
            max_tokens=min(default, room) if options.max_tokens is None else options.max_tokens,
            sampling=sampling,
            stop=tuple(options.stop),
            ignore_eos=options.ignore_eos,
            logprobs=options.top_logprobs,
            priority=priority,
            salt=options.salt(tenant),
            n=options.n,
            grammar=options.grammar,
            thinking=Thinking(options.thinking) if options.thinking else None,
            score_prompt=options.scores_prompt,
        )


def job_number(key: int) -> int:
    return key // MAX_CHOICES
