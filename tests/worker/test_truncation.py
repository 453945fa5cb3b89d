"""`truncate`, and a completion's `parse_special`."""

import pytest

from prefixq.protocol.errors import RequestError
from prefixq_worker.dispatch.prompter import Prompter
from tests.support.chats import vocabulary
from tests.support.processes import CHAT, COMPLETIONS
from tests.support.tiny_models import IM_END

CONTEXT = 200
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"


@pytest.fixture(scope="module")
def prompter():
    return Prompter(vocabulary() | {"tokenizer.chat_template": TEMPLATE}, CONTEXT)


def chat(long, **options):
    """A short cell in the system message and a long one in the user's, both between other text."""
    messages = [{"role": "system", "content": "For Ann."}, {"role": "user", "content": f"Read: {long} Is it late?"}]
    spans = [{"message": 0, "start": 4, "end": 7}, {"message": 1, "start": 6, "end": 6 + len(long)}]
    return {"messages": messages, "truncate": spans} | options


@pytest.mark.parametrize("repeats", [300, 300_000])
def test_only_the_longest_span_is_cut_and_hardly_more_than_needed(prompter, repeats):
    long = "word é " * repeats
    options, tokens = prompter.read(CHAT, chat(long, max_tokens=20), 0)
    text = b"".join(map(prompter.tokenizer.spelling, tokens.tolist())).decode()
    kept = long[: len(long) - options.truncated_characters]
    assert text == f"[system]For Ann.<|im_end|>[user]Read: {kept} Is it late?<|im_end|>"
    assert CONTEXT - 20 - 4 <= len(tokens) <= CONTEXT - 20


def test_an_answer_without_a_limit_is_left_room_and_what_fits_stays_whole(prompter):
    assert len(prompter.read(CHAT, chat("word " * 300), 0)[1]) <= CONTEXT - 30
    assert prompter.read(CHAT, chat("word"), 0)[0].truncated_characters == 0


def test_what_no_cut_helps_is_refused_as_too_long(prompter):
    with pytest.raises(RequestError, match="context holds 200"):
        prompter.read(CHAT, chat("word " * 300, max_tokens=CONTEXT), 0)


@pytest.mark.parametrize("spans", [[(0, 9)], [(2, 1)], [(0, 3), (2, 4)]])
def test_spans_must_lie_in_the_text_in_order(prompter, spans):
    body = {"prompt": "word", "truncate": [{"start": start, "end": end} for start, end in spans]}
    with pytest.raises(RequestError, match="'truncate'"):
        prompter.read(COMPLETIONS, body, 0)


def test_a_completion_can_keep_markers_as_text(prompter):
    for options, count in (({}, 1), ({"parse_special": False}, 0)):
        _, tokens = prompter.read(COMPLETIONS, {"prompt": "a<|im_end|>"} | options, 0)
        assert tokens.tolist().count(IM_END) == count
