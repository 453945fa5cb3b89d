"""How long an answer may be."""

from dataclasses import dataclass

from prefixq.protocol.errors import RequestError


@dataclass(frozen=True)
class LengthLimit:
    tokens: int
    """For prompt and answer together."""
    name: str
    """The start of the error's message."""
    fix: str
    """The end of the error's message."""

    @classmethod
    def of_context(cls, tokens: int) -> "LengthLimit":
        return cls(tokens, "The model's context holds", "Shorten the prompt")

    @classmethod
    def of_cache(cls, tokens: int) -> "LengthLimit":
        return cls(tokens, "The worker's cache holds", "Raise --cache-memory, or shorten the prompt")

    def room(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """Return the tokens left for an answer. Raises RequestError if `max_tokens` asks for more."""
        if max_tokens == 0 and prompt_tokens > self.tokens:
            raise self.exceeded(f"{prompt_tokens:,}")
        answer = 1 if max_tokens is None else max_tokens
        if prompt_tokens + answer > self.tokens:
            needed = f"{prompt_tokens:,} in the prompt and {answer:,} for the answer"
            raise self.exceeded(needed, " or lower max_tokens")
        return self.tokens - prompt_tokens

    def exceeded(self, needed: str, other_fix: str = "") -> RequestError:
        message = f"{self.name} {self.tokens:,} tokens, but this request needs {needed}. {self.fix}{other_fix}."
        return RequestError(message, code="context_length_exceeded")
