"""A tokenised job as the engine's request."""

from collections.abc import Iterable

from prefixq.protocol.requests import CHAT, Options
from prefixq_engine.request import Request, Sampling
from prefixq_engine.tokens import Tokens
from prefixq_worker.lengths import COMPLETION_MAX_TOKENS, LengthLimit


class Requests:
    def __init__(self, limits: Iterable[LengthLimit], chat_max_tokens: int) -> None:
        self._limits, self._chat_max_tokens = tuple(limits), chat_max_tokens

    def make(self, key: int, url: str, options: Options, prompt: Tokens, tenant: str, priority: int = 0) -> Request:
        """Raises RequestError if it is too long."""
        room = min(limit.room(len(prompt), options.max_tokens) for limit in self._limits)
        default = self._chat_max_tokens if url == CHAT else COMPLETION_MAX_TOKENS
        return Request(
            key=key,
            prompt=prompt,
            max_tokens=options.max_tokens or min(default, room),
            sampling=Sampling(options.temperature, options.top_k, options.top_p, options.min_p, options.seed),
            stop=tuple(options.stop),
            ignore_eos=options.ignore_eos,
            logprobs=options.top_logprobs,
            priority=priority,
            salt=options.salt(tenant),
        )
