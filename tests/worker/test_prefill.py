import json
from datetime import UTC, datetime

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.random_model import CHATML
from prefixq.protocol.errors import RequestError
from prefixq_engine.text.chat.template import ChatTemplate
from tests.support.bodies import Answering
from tests.support.chats import THINKING_TEMPLATE, Prompting, message, sentence_piece_vocabulary
from tests.support.tiny_models import gguf_parts, hf_model, write_gguf, write_speaker

HI = message("user", "Hi")
BEGUN = message("assistant", '{"capital": "')
OPEN = '«<|im_start|>»user\nHi«<|im_end|>»\n«<|im_start|>»assistant\n{"capital": "'
FLAGS = {"continue_final_message": True, "add_generation_prompt": False}
SCHEMA = {
    "type": "object",
    "properties": {"capital": {"enum": ["Lima", "Oslo"]}, "large": {"type": "boolean"}},
    "required": ["capital", "large"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    scripts = [["[ponder]", "<think>", "[so]", " Hm.", "</think>", "\n\nYes."]]
    return Answering(write_speaker(tmp_path_factory.mktemp("speaker") / "model.gguf", scripts, THINKING_TEMPLATE))


def continuation(ask, text, **options):
    messages = [HI, message("assistant", text)]
    return ask.chat("", messages=messages, continue_final_message=True, **options)["choices"][0]["message"]


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        (FLAGS, ""),
        ({"continue_final_message": True}, ""),
        ({"chat_template_kwargs": FLAGS}, ""),
        ({"add_generation_prompt": False}, "«<|im_end|>»\n"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "«<|im_end|>»\n"),
        ({}, "«<|im_end|>»\n«<|im_start|>»assistant\n"),
    ],
)
def test_the_last_message_is_continued_only_on_request(options, ending):
    assert Prompting().shown(HI, BEGUN, **options) == OPEN + ending


@pytest.mark.parametrize("source", [CHATML, THINKING_TEMPLATE], ids=["keeps spaces", "trims"])
@pytest.mark.parametrize("text", ["Hi", "It is ", "1\n", "assistant", "<think>\nSo"])
def test_a_continued_prompt_is_that_of_transformers(source, text):
    messages = [HI, message("assistant", text)]
    theirs, _ = render_jinja_template([messages], chat_template=source, continue_final_message=True)
    assert ChatTemplate(source, {}).render(messages, datetime.now(UTC), {}, continue_final_message=True) == theirs[0]


def test_an_empty_message_keeps_its_header():
    assert Prompting().tokens(HI, message("assistant", ""), **FLAGS) == Prompting().tokens(HI)


def test_a_message_that_the_template_drops_cannot_be_continued():
    with pytest.raises(RequestError, match="cannot be continued"):
        Prompting("{{ messages[0].content }}").tokens(HI, BEGUN, **FLAGS)


def test_thinking_goes_on_where_the_message_has_begun_it(ask):
    begun = "<think>\nLet me see, at some length. [so]"
    reply = continuation(ask, begun)
    assert (reply["reasoning_content"], reply["content"]) == (" Hm.", "Yes.")
    reply = continuation(ask, begun, guided_choice=["A"])
    assert (reply["reasoning_content"], reply["content"].strip()) == (" Hm.", "A")


@pytest.mark.parametrize("begun", ["[ponder]", "<think>Hm.</think>And so, at some length: [ponder]"])
def test_thinking_cannot_begin_in_the_middle_of_a_message(ask, begun):
    assert continuation(ask, begun, guided_choice=["A"]) == {"role": "assistant", "content": "A", "refusal": None}


@pytest.mark.parametrize(
    "begun", ["{", '{"capital": "', '{"capital": "Li', '{"capital": ', '{"capital": "Lima", "large": true}']
)
@pytest.mark.parametrize("thinking", ["", "<think>Hm.</think>\n\n"])
def test_json_that_the_message_has_begun_is_completed(ask, thinking, begun):
    whole = json.loads(begun + continuation(ask, thinking + begun, guided_json=SCHEMA)["content"])
    assert (whole["capital"] in ("Lima", "Oslo"), type(whole["large"])) == (True, bool)


def test_after_other_text_a_format_binds_the_continuation(ask):
    assert json.loads(continuation(ask, "Here it is:", guided_json=SCHEMA)["content"]).keys() == {"capital", "large"}


def test_a_beginning_that_cannot_be_enforced_is_refused(ask):
    with pytest.raises(RequestError, match=r"'guided_json'.*does not fit"):
        continuation(ask, '{"city": "', guided_json=SCHEMA)
    with pytest.raises(RequestError, match=r"'tools'.*has begun"):
        continuation(ask, "<tool_call>\n{", functions=[{"name": "f"}], function_call={"name": "f"})


def test_a_continuation_keeps_its_leading_space(tmp_path):
    template = "{{ messages | join(attribute='content') }}"
    vocabulary = sentence_piece_vocabulary() | {"tokenizer.chat_template": template}
    tokens = vocabulary["tokenizer.ggml.tokens"]
    metadata, tensors = gguf_parts(hf_model("llama", vocab_size=len(tokens)))
    metadata = {key: value for key, value in metadata.items() if "tokenizer" not in key} | vocabulary
    ask = Answering(write_gguf(tmp_path / "model.gguf", metadata, tensors))
    spaces = {"logit_bias": {str(tokens.index("▁")): 100}, "max_tokens": 2}
    assert ask.chat("It is", **spaces)["choices"][0]["message"]["content"] == " "
    assert continuation(ask, "It is", **spaces)["content"] == "  "
    assert continuation(ask, "It is", guided_regex="a", **spaces)["content"] == "a"
