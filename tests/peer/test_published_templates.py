"""Published chat templates. Runs only where LLAMA_TEMPLATES names the folder models/templates of llama.cpp's source."""

import json
import os
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from prefixq_engine.text.chat.template import ChatTemplate
from prefixq_engine.text.chat.tool_calls import call_format, parse_calls
from tests.support.chats import message

pytestmark = pytest.mark.skipif("LLAMA_TEMPLATES" not in os.environ, reason="LLAMA_TEMPLATES names no folder")

FORMATS = {
    "Qwen-Qwen3-0.6B": "json",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "json",
    "ibm-granite-granite-3.3-2B-Instruct": "granite_list",
    "ibm-granite-granite-4.0": "json",
    "ibm-granite-granite-4.1": "json",
    "Qwen3.5-4B": "xml",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "xml",
    "meta-llama-Llama-3.1-8B-Instruct": "llama",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral_list",
    "google-gemma-4-31B-it": "gemma",
    "LFM2-8B-A1B": "lfm",
    "LFM2.5-8B-A1B": "lfm",
    "LFM2.5-Instruct": "lfm",
    "NVIDIA-Nemotron-Nano-v2": "nemotron_list",
}
OTHERS = ["CohereForAI-c4ai-command-r7b-12-2024-tool_use", "openai-gpt-oss-120b", "google-gemma-2-2b-it"]
ARGUMENTS = {"city": "Tromsø, x: y", "days": 2, "more": {"hours": [1, True, "noon"]}}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": PARAMETERS}}]


def source(name):
    return (Path(os.environ["LLAMA_TEMPLATES"]) / f"{name}.jinja").read_text()


def render(name, *messages, **variables):
    return ChatTemplate(source(name), {}).render(messages, datetime.now(UTC), variables)


@pytest.mark.parametrize("name", FORMATS)
def test_the_call_that_a_template_writes_is_read_back(name):
    style = call_format(source(name))
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
    chat = [message("assistant", None, tool_calls=[call]), message("tool", "Sun", tool_call_id="call_1")]
    text = render(name, message("user", "Hi"), *chat, tools=TOOLS)
    if style == "llama":  # Its call is a whole answer.
        text = text[text.rindex('{"name"') :].partition("<|eot_id|>")[0]
    _, calls = parse_calls(text, style, {"weather": {"city": False}}, whole=True)
    assert (style, [json.loads(call.arguments) for call in calls]) == (FORMATS[name], [ARGUMENTS])


def test_gpt_oss_is_shown_each_call_before_its_result():
    name = "openai-gpt-oss-120b"
    calls = [{"id": each, "type": "function", "function": {"name": each, "arguments": "{}"}} for each in "ab"]
    asking = message("assistant", "Looking.", reasoning_content="Hm.", tool_calls=calls)
    results = [message("tool", each.upper(), tool_call_id=each) for each in "ba"]
    text = render(name, message("user", "Hi"), asking, *results, tools=[{"function": {"name": "a"}}])
    found = re.findall(r'Hm\.|Looking\.|to=functions\.\w|functions\.\w(?= to=)|"[AB]"', text)
    assert found == ["Hm.", "Looking.", "to=functions.a", "functions.a", '"A"', "to=functions.b", "functions.b", '"B"']
    assert call_format(source(name)) == "harmony"


@pytest.mark.parametrize("name", ["unsloth-Apriel-1.5", "MiniMax-M2", "MiniMax-M3", "GLM-4.6"])
def test_other_formats_are_not_taken_for_a_known_one(name):
    assert call_format(source(name)) is None


@pytest.mark.parametrize("name", [*FORMATS, *OTHERS])
def test_every_message_reaches_the_prompt(name):
    roles = ["developer", "system", "user", "user"]
    text = render(name, *(message(role, f"Text {index}.") for index, role in enumerate(roles)), tools=TOOLS)
    assert [text.count(f"Text {index}.") for index in range(4)] == [1] * 4
