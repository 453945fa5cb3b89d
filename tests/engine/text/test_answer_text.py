import pytest

from prefixq_engine.text.answer_text import AnswerText
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from tests.support.tiny_models import tokenizer_metadata


def generate(text, max_tokens=99, stop=(), ignore_eos=False):
    tokenizer = Tokenizer(tokenizer_metadata())
    answer = AnswerText(tokenizer, max_tokens, stop, ignore_eos)
    reason = next(filter(None, map(answer.append, tokenizer.encode(text).tolist())), None)
    return answer.text, reason


@pytest.mark.parametrize(
    ("stop", "kept"),
    [
        (["the war"], "while "),
        (["he wa"], "while t"),
        (["closed", "was"], "while the warehouse "),
        (["he", " the"], "while"),
        (["while"], ""),
        (["", "é"], "while the warehouse was closed "),
    ],
)
def test_an_answer_is_cut_at_the_earliest_stop_string(stop, kept):
    assert generate("while the warehouse was closed é!", stop=stop) == (kept, "stop")


@pytest.mark.parametrize("marker", ["<|im_end|>", "<|endoftext|>"])
def test_every_end_token_stops_unless_it_is_ignored(marker):
    assert generate(f"a{marker}b") == ("a", "stop")
    assert generate(f"a{marker}b", max_tokens=2) == ("a", "stop")
    assert generate(f"a{marker}b", max_tokens=3, ignore_eos=True) == ("ab", "length")


def test_a_limit_inside_a_character_leaves_valid_text():
    assert generate("a🦙", max_tokens=3) == ("a\ufffd", "length")
