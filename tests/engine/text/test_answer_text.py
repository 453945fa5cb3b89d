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


@pytest.mark.parametrize(
    ("stop", "result"),
    [
        (["<|im_start|>"], ("a", "stop")),
        (["<|im_start|>user"], ("a b\n", "stop")),
        (["b\n<|im_start|>u"], ("a ", "stop")),
        (["start|> b\n<|im_start|>"], ("a", "stop")),
        (["c<|im_end|>"], ("a b\nuser ", "stop")),
        (["<|im_start|>system", "start", "<"], ("a b\nuser c", "stop")),
        (["a b"], ("", "stop")),
    ],
)
def test_a_stop_string_may_spell_a_control_token(stop, result):
    assert generate("a<|im_start|> b\n<|im_start|>user c<|im_end|>", stop=stop) == result


def test_a_stop_string_stops_at_an_end_token_that_is_otherwise_ignored():
    assert generate("a<|im_end|>b", stop=["<|im_end|>"], ignore_eos=True) == ("a", "stop")


def test_a_limit_inside_a_character_leaves_valid_text():
    assert generate("a🦙", max_tokens=3) == ("a\ufffd", "length")
