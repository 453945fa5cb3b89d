"""Walks through the masks of the real matcher, as a model without any sense would."""

import numpy as np

from prefixq_engine.text.grammars.constraint import Constraints
from prefixq_engine.text.grammars.grammar import Grammar
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from prefixq_engine.weights.gguf_file import read_gguf


class Walker:
    def __init__(self, model):
        self._constraints = Constraints(Tokenizer(read_gguf(model).metadata))
        self._tokens = self._constraints.tokens
        self._bytes = {text[0]: token for token, text in enumerate(self._tokens) if len(text) == 1}
        self._closes = np.array([any(byte in b'"]}' for byte in text) for text in self._tokens])
        self._is_digit = np.array([text.isdigit() for text in self._tokens])

    def grammar(self, schema):
        """Raises PromptError if the schema is refused."""
        grammar = Grammar()
        source = grammar.text([grammar.json(schema)])
        self._constraints.check(source)
        return source

    def calls(self, style, tools, **options):
        """Takes each tool's schema by its name."""
        grammar = Grammar()
        source = grammar.text([grammar.calls(style, {name: (tools[name], False) for name in tools}, **options)])
        self._constraints.check(source)
        return source

    def accepts(self, grammar, text):
        matcher = self._constraints._new_matcher(grammar)
        tokens = [self._bytes[byte] for byte in text.encode()]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def answer(self, grammar, random, *, hostile=False, most_tokens=5000):
        """A random answer, or None if it does not end. A `hostile` one ends nothing while it can go on."""
        matcher = self._constraints._new_matcher(grammar)
        end = self._constraints.eos_token_id
        text = b""
        token = end
        for _ in range(most_tokens):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: end + 1] > 0
            assert not matcher.is_error(), (text, matcher.get_error())
            if hostile:
                allowed[end] &= allowed.sum() == 1
                wishes = [self._is_digit, ~self._closes]
                stays = self._is_digit[token] and allowed[token] and random.random() < 0.9
            else:
                wishes = [self._closes] if random.random() < 0.2 else []
                stays = False
            if not stays:
                liked = next((allowed & wish for wish in wishes if (allowed & wish).any()), allowed)
                token = int(random.choice(liked.nonzero()[0]))
            if token == end:
                return text.decode()
            assert matcher.consume_token(token)
            text += self._tokens[token]
        return None
