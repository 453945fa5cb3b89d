"""The formats of tool calls besides Qwen's: recognised, read and enforced."""

import json
import random
from types import SimpleNamespace

import jsonschema_rs
import pytest

from prefixq.protocol.errors import RequestError
from prefixq_engine.text.call_formats import CALL_MARKERS, CallFormat
from prefixq_engine.text.chat.tool_calls import parse_calls
from prefixq_worker.inference.responses import Decoder
from tests.support.chats import Prompting, message, vocabulary
from tests.support.grammar_walks import Walker

ARGUMENTS = {"days": 2, "zip": "01, 50"}
OBJECT = f'{{"name": "find", "arguments": {json.dumps(ARGUMENTS)}}}'
EXAMPLES = {
    "llama": ('{"name": function name, "parameters": ', OBJECT.replace("arguments", "parameters")),
    "mistral": ("[TOOL_CALLS][ARGS]", f"[TOOL_CALLS]find[ARGS]{json.dumps(ARGUMENTS)}" * 2),
    "mistral_list": ("[TOOL_CALLS]", f"[TOOL_CALLS][{OBJECT}, {OBJECT}]"),
    "gemma": ("<|tool_call>", '<|tool_call>call:find{days:2,zip:<|"|>01, 50<|"|>}<tool_call|>' * 2),
    "lfm": (
        "List of tools: ",
        '<|tool_call_start|>[find(days=2, zip="01, 50"), find(days=2, zip="01, 50")]<|tool_call_end|>',
    ),
    "nemotron_list": ("<TOOLCALL>", f"<TOOLCALL>[{OBJECT}, {OBJECT}]</TOOLCALL>"),
    "granite_list": ("<|tool_call|> followed by a JSON list", f"<|tool_call|>[{OBJECT}, {OBJECT}]"),
}
"""What each format's templates spell, and an answer with two calls, or with Llama's one."""
SCHEMA = {
    "type": "object",
    "properties": {
        "area": {"anyOf": [{"enum": ["north", "south"]}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "hours": {"type": "array", "items": {"type": "string", "maxLength": 2}, "maxItems": 2},
        "zip": {"type": "string"},
    },
    "required": ["days"],
}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}]
HI = message("user", "Hi")


@pytest.fixture(scope="module")
def walker(llama):
    return Walker(llama)


def prompting(style, each_message="{{ m.content }}"):
    """Its vocabulary has the calls' markers as control tokens."""
    metadata = vocabulary()
    markers = sorted(CALL_MARKERS - set(metadata["tokenizer.ggml.tokens"]))
    metadata["tokenizer.ggml.tokens"] += markers
    metadata["tokenizer.ggml.token_type"] += [3] * len(markers)
    sign, _ = EXAMPLES[style]
    return Prompting(f"{{# tools {sign} #}}{{% for m in messages %}}{each_message}{{% endfor %}}", metadata)


def read(style, text, whole=True):
    around, calls = parse_calls(text, CallFormat(style), {"find": {}}, whole=whole)
    return around, [json.loads(call.arguments) for call in calls]


@pytest.mark.parametrize("style", EXAMPLES)
def test_a_templates_format_is_read_from_an_answers_tokens(style):
    chat = prompting(style)
    options, _ = chat.read(HI, tools=TOOLS, tool_choice="required")
    text = chat.tokenizer.decode(chat.tokenizer.encode(EXAMPLES[style][1]))
    answer = SimpleNamespace(finish_reason="stop")
    around, calls = Decoder(chat.tokenizer).tool_calls(answer, text, options.calling)
    assert (options.calling.format, around) == (style, "")
    assert calls == [("find", json.dumps(ARGUMENTS))] * (1 if style == "llama" else 2)


@pytest.mark.parametrize("style", EXAMPLES)
def test_an_unknown_tool_and_a_cut_off_call_stay_text(style):
    _, text = EXAMPLES[style]
    for faulty in (text.replace("find", "other"), text[: text.index("50")]):
        assert read(style, faulty, whole=False) == (faulty, [])


@pytest.mark.parametrize(
    ("style", "text", "arguments"),
    [
        ("gemma", '<|tool_call>call:find{a:{b c:[1,true,<|"|>"}\n<|"|>]}}', {"a": {"b c": [1, True, '"}\n']}}),
        ("lfm", "<|tool_call_start|>[find(a=['it\\'s\\n)', None], b=-1.5)]", {"a": ["it's\n)", None], "b": -1.5}),
        ("mistral", '[TOOL_CALLS]find[CALL_ID]a1b2c3d4e[ARGS]{"a": "[TOOL_CALLS]"}', {"a": "[TOOL_CALLS]"}),
    ],
)
def test_values_are_read_as_the_model_writes_them(style, text, arguments):
    assert read(style, f"Looking. {text}") == ("Looking.", [arguments])


@pytest.mark.parametrize("style", EXAMPLES)
def test_an_enforced_call_is_the_models_own_text_and_always_fits_its_schema(walker, style):
    _, text = EXAMPLES[style]
    for optional in (False, True):
        grammar = walker.calls(CallFormat(style), {"find": SCHEMA}, several=True, optional=optional)
        assert walker.accepts(grammar, text)
        assert walker.accepts(grammar, "No call.") == optional
        assert not walker.accepts(grammar, text.replace("2", "12"))
    bounded = SCHEMA | {"properties": SCHEMA["properties"] | {"zip": {"type": "string", "maxLength": 3}}}
    for schema in (bounded, bounded | {"required": []}, {}):
        grammar = walker.calls(CallFormat(style), {"find": schema}, several=False, optional=False)
        for seed in range(4):
            around, [arguments] = read(style, walker.answer(grammar, random.Random(seed)))
            assert (around, jsonschema_rs.is_valid(schema, arguments)) == ("", True)


def test_llamas_call_is_the_whole_answer_and_cannot_stand_beside_a_format():
    _, call = EXAMPLES["llama"]
    for text in (f"Such as {call}", f"{call} is an example."):
        assert read("llama", text) == (text, [])
    with pytest.raises(RequestError, match="Leave out the format or the tools"):
        prompting("llama").read(HI, tools=TOOLS, response_format={"type": "json_object"})


def history():
    call = {
        "id": "call_" + "0" * 24,
        "type": "function",
        "function": {"name": "find", "arguments": '{"zip": "[ARGS]"}'},
    }
    return [message("assistant", None, tool_calls=[call]), message("tool", "Oslo", tool_call_id=call["id"])]


def test_mistrals_template_gets_the_same_short_id_for_a_call_and_its_result():
    ids = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.id }} {% endfor %}{{ m.tool_call_id }} {{ m.content }}"
    _, of_call, of_result, _ = prompting("mistral", ids).shown(*history(), tools=TOOLS).split()
    assert (of_call, len(of_call), of_call.isalnum()) == (of_result, 9, True)


def test_lfm2s_template_gets_earlier_calls_as_text():
    shown = prompting("lfm").shown(*history(), tools=TOOLS)
    assert shown == '«<|tool_call_start|>»[find(zip="[ARGS]")]«<|tool_call_end|>»Oslo'


def test_granite_3s_template_gets_earlier_calls_as_text():
    shown = prompting("granite_list").shown(*history(), tools=TOOLS)
    assert shown == '«<|tool_call|>»[{"name": "find", "arguments": {"zip": "[ARGS]"}}]Oslo'
