from datetime import UTC, datetime

import pytest

from prefixq_engine.errors import PromptError
from prefixq_engine.text.chat.template import ChatTemplate

USER = [{"role": "user", "content": "Hi"}]


def render(source, messages=USER, **variables):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(messages, datetime(2030, 1, 2, tzinfo=UTC), variables)


def test_a_template_sees_markers_variables_and_the_submissions_date():
    source = "{{ bos_token }}{{ strftime_now('%d %b %Y') }} {{ enable_thinking }} {{ add_generation_prompt }}"
    assert render(source + "{{ messages[0].content }}", enable_thinking=False) == "<s>02 Jan 2030 False TrueHi"


def test_blocks_are_trimmed_and_transformers_extensions_work():
    source = (
        "  {% for m in messages %}\n{% generation %}{{ m.content or 1 }}{% endgeneration %}{% break %}{% endfor %}\n"
    )
    assert render(source, [*USER, {"role": "assistant", "content": ""}]) == "Hi"


def test_a_users_text_is_never_run_as_a_template():
    assert render("{{ messages[0].content }}", [{"role": "user", "content": "{{ 1 + 1 }}"}]) == "{{ 1 + 1 }}"


def test_tool_history_and_text_parts_render():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"z": "<é>", "a": 1}'}}
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    source = (
        "{% for m in messages %}[{{ m.role + ':' + m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}]{% endfor %}"
    )
    assert render(source, messages) == '[system:one\ntwo][assistant:f{"z": "<é>", "a": 1}]'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "chat template failed"),
        (None, "no chat template"),
    ],
)
def test_a_failure_carries_the_templates_message(source, message):
    with pytest.raises(PromptError, match=message):
        render(source)
