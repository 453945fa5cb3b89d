"""Which template a chat gets, and what becomes of messages that it refuses or drops."""

import pytest

from prefixq.protocol.errors import RequestError
from prefixq_engine.text.answer_text import AnswerText
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.text.chat.tool_calls import call_format
from tests.support.chats import THINKING_TEMPLATE, Prompting, message, vocabulary

EVERY_ROLE = "{% for m in messages %}({{ m.role }}: {{ m.content }}){% endfor %}"
KNOWN_ROLES = (
    "{% set developer_preamble = 'Obey the developer.' %}"
    "{% for m in messages if m.role in ('system', 'user') %}({{ m.role }}: {{ m.content }}){% endfor %}"
)
"""Like Command R7B's, it has the word developer, and skips that role."""
ONE_INSTRUCTION = (
    "{% for m in messages if m.role == 'user' or (m is sameas messages[0] and m.role in ('system', 'developer')) %}"
    "({{ m.role }}: {{ m.content }}){% endfor %}"
)
"""Like gpt-oss's, it skips every instruction but the first."""
TOOLS = [{"type": "function", "function": {"name": "find"}}]
HI = message("user", "Hi")


def with_tokens(texts, kind):
    metadata = vocabulary()
    metadata["tokenizer.ggml.tokens"] += texts
    metadata["tokenizer.ggml.token_type"] += [kind] * len(texts)
    return metadata


def ollamas_gemma_3(**changes):
    metadata = with_tokens(["<start_of_turn>", "<end_of_turn>"], 1) | {"general.architecture": "gemma3"}
    return Prompting(None, metadata | changes)


def test_a_developer_is_the_system_unless_the_template_has_that_role():
    chat = [message("developer", "French."), HI]
    assert Prompting(KNOWN_ROLES).shown(*chat) == "(system: French.)(user: Hi)"
    assert Prompting(ONE_INSTRUCTION).shown(*chat) == "(developer: French.)(user: Hi)"


def test_neighbours_are_merged_only_if_the_template_would_drop_one():
    chat = [message("system", "Brief."), message("developer", "French."), HI]
    assert Prompting(ONE_INSTRUCTION).shown(*chat) == "(system: Brief.\n\nFrench.)(user: Hi)"
    assert Prompting(EVERY_ROLE).shown(*chat) == "(system: Brief.)(system: French.)(user: Hi)"


@pytest.mark.parametrize(
    ("template", "dropped"),
    [
        (ONE_INSTRUCTION, message("system", "Hi")),
        (KNOWN_ROLES, message("tool", "Hi")),
        (EVERY_ROLE, message("assistant", None, tool_calls=[{"function": {"name": "find", "arguments": "{}"}}])),
    ],
)
def test_a_message_that_would_be_dropped_is_named(template, dropped):
    chat = Prompting(template)
    assert chat.shown(HI, HI) == "(user: Hi)(user: Hi)"
    with pytest.raises(RequestError, match=f"leave out the {dropped['role']} message after one from the user"):
        chat.shown(HI, dropped)


def test_ollamas_gemma_3_gets_gemmas_prompts_with_neighbours_merged():
    chat = [message("system", "Brief."), message("system", "French."), message("user", " Context."), HI]
    assert ollamas_gemma_3().shown(*chat, message("assistant", "Salut "), HI) == (
        "«<|im_start|>»«<start_of_turn>»user\nBrief.\n\nFrench.\n\nContext.\n\nHi«<end_of_turn>»\n"
        "«<start_of_turn>»model\nSalut«<end_of_turn>»\n"
        "«<start_of_turn>»user\nHi«<end_of_turn>»\n«<start_of_turn>»model\n"
    )


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_template_without_a_system_role_gets_its_text_in_the_first_user_message(role):
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}" + EVERY_ROLE
    skipping = "{% for m in messages if m.role != 'system' %}({{ m.role }}: {{ m.content }}){% endfor %}"
    chat = [message(role, "Brief."), message("system", "French."), HI, message("assistant", "Salut"), HI]
    expected = "(user: Brief.\n\nFrench.\n\nHi)(assistant: Salut)(user: Hi)"
    assert [Prompting(template).shown(*chat) for template in (refusing, skipping)] == [expected] * 2


def test_what_merging_cannot_mend_carries_the_templates_message():
    with pytest.raises(RequestError, match="must take turns"):
        ollamas_gemma_3().shown(HI, HI, message("system", "French."))


def test_a_base_model_gets_no_template():
    with pytest.raises(RequestError, match=r"no chat template.*--chat-template"):
        ollamas_gemma_3(**{"tokenizer.ggml.add_space_prefix": False}).shown(HI)


def test_the_template_named_tool_use_serves_chats_with_tools():
    chat = Prompting(EVERY_ROLE, vocabulary() | {"tokenizer.chat_template.tool_use": THINKING_TEMPLATE})
    assert chat.shown(HI) == "(user: Hi)"
    assert chat.shown(HI, tools=TOOLS) == Prompting().shown(HI, tools=TOOLS)
    assert chat.read(HI, tools=TOOLS)[0].calling.format == "json"


@pytest.mark.parametrize("hint", ["<tool_calls>[...]</tool_calls>", "<invoke name=...>", "<arg_key>"])
def test_another_format_inside_qwens_tags_is_not_taken_for_qwens(hint):
    assert call_format(THINKING_TEMPLATE + hint) is None
    with pytest.raises(RequestError, match="'tools' is not supported"):
        Prompting(THINKING_TEMPLATE + hint).read(HI, tools=TOOLS)


@pytest.mark.parametrize("kind", [3, 4])
@pytest.mark.parametrize(
    "said",
    [
        ["[THINK]", "Hm", "[/THINK]", "Yes"],
        ["<|START_THINKING|>", "Hm", "<|END_THINKING|>", "<|START_RESPONSE|>", "Yes", "<|END_RESPONSE|>"],
    ],
    ids=["magistral", "cohere"],
)
def test_other_families_thinking_is_kept_apart_and_can_be_closed(said, kind):
    metadata = with_tokens([text for text in said if not text.isalpha()], kind)
    metadata["tokenizer.ggml.tokens"][metadata["tokenizer.ggml.tokens"].index("</think>")] = "<unused>"
    chat = Prompting(EVERY_ROLE, metadata)
    answer = AnswerText(chat.tokenizer, 100, [], False, Thinking(chat.read(HI)[0].thinking))
    for token in chat.tokenizer.encode("".join(said)).tolist():
        answer.append(token)
    assert (answer.reasoning, answer.text) == ("Hm", "Yes")
    closed = Prompting(EVERY_ROLE + said[0], metadata).shown(HI, reasoning_effort="none")
    assert closed == f"(user: Hi)«{said[0]}»«{said[2]}»"
