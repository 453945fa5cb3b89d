import json

import jsonschema_rs
import pytest

from prefixq.protocol.errors import RequestError
from prefixq_engine.text.call_formats import CallFormat
from prefixq_engine.text.chat.tool_calls import parse_calls
from prefixq_engine.text.grammars.parameters import text_parameters
from tests.support.bodies import CHAT, Answering
from tests.support.tiny_models import gguf_parts, hf_model, write_gguf, write_speaker

# The prompt ends with the user's text, which starts a script.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Use <tool_call>FORMAT</tool_call>{% endif %}{{ messages[-1].content }}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif open %}<think>\n{% endif %}"
)
JSON_CALL = '<tool_call>\n{"name": "find", "arguments": {"zip": "0150", "days": 2}}\n</tool_call>'
XML_CALL = (
    "<tool_call>\n<function=find>\n<parameter=zip>\n0150\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>"
)
PARAMETERS = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "maxLength": 4},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    },
    "required": ["zip", "days"],
    "$defs": {"unit": {"enum": ["c", "f"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "stop"}},
]
HINTS = {"json": '{"name": ...}', "xml": "<function=...>"}


@pytest.fixture(scope="module", params=HINTS)
def style(request):
    return request.param


@pytest.fixture(scope="module")
def ask(style, tmp_path_factory):
    call = JSON_CALL if style == "json" else XML_CALL
    scripts = [
        ["[ponder]", "<think>", "\nHm. STOP\n", "</think>", "\n\nYes. STOP now"],
        ["[call]", "Looking.\n", call, "\n" + call],
        ["[unknown]", call.replace("find", "other")],
        ["[mumble]", "Mm"],
    ]
    path = tmp_path_factory.mktemp("speaker") / "model.gguf"
    return Answering(write_speaker(path, scripts, TEMPLATE.replace("FORMAT", HINTS[style])))


@pytest.fixture(scope="module")
def babble(style, tmp_path_factory):
    metadata, tensors = gguf_parts(hf_model("llama"))
    metadata["tokenizer.chat_template"] = TEMPLATE.replace("FORMAT", HINTS[style])
    return Answering(write_gguf(tmp_path_factory.mktemp("babbler") / "model.gguf", metadata, tensors))


def test_thinking_is_returned_apart_and_counted(ask):
    body = ask.chat("[ponder]", stop="STOP", logprobs=True)
    choice, usage = body["choices"][0], body["usage"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Hm. STOP", "Yes. ")
    assert (usage["completion_tokens"], usage["completion_tokens_details"]["reasoning_tokens"]) == (4, 3)
    assert len(choice["logprobs"]["content"]) == 1


def test_an_answer_that_ends_while_thinking_is_empty_and_cut_off(ask):
    message = ask.chat("[ponder]", max_tokens=2)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Hm. STOP", "")
    assert (ask.result.cut_off_answers, ask.result.empty_answers, ask.result.reasoning_tokens) == (1, 1, 2)


def test_a_raw_completion_keeps_its_thinking(ask):
    assert ask.complete("[ponder]")["choices"][0]["text"] == "<think>\nHm. STOP\n</think>\n\nYes. STOP now"
    body = ask.complete("<think>", structured_outputs={"choice": ["A"]})
    assert body["choices"][0]["text"] == "\nHm. STOP\n</think>A"


def test_a_format_binds_what_follows_the_thinking(ask):
    message = ask.chat("[ponder]", structured_outputs={"choice": ["A", "B"]})["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"] in ("A", "B")) == ("Hm. STOP", True)


def test_a_template_may_open_the_block_or_close_it(ask):
    end = {str(ask.engine.tokenizer.special("</think>")): 5}
    options = {"structured_outputs": {"choice": ["A"]}, "logit_bias": end}
    opened = ask.chat("Hi", chat_template_kwargs={"open": True}, **options)["choices"][0]["message"]
    closed = ask.chat("Hi", chat_template_kwargs={"enable_thinking": False}, **options)["choices"][0]["message"]
    assert (opened["reasoning_content"], opened["content"]) == ("", "A")
    assert closed == {"role": "assistant", "content": "A", "refusal": None}


def test_a_block_that_the_template_opens_may_end_in_several_tokens(tmp_path):
    scripts = [["\n\n\n", "Hm. STOP", "\n</th", "ink>\n\nYes", ". STOP now"]]
    template = "{{ messages[-1].content }}<think>{{ '\n\n\n' }}"
    ask = Answering(write_speaker(tmp_path / "model.gguf", scripts, template))

    def said(**options):
        message = ask.chat("Hi", **options)["choices"][0]["message"]
        return message.get("reasoning_content"), message["content"]

    assert said(stop="STOP") == ("Hm. STOP", "Yes. ")
    assert said(structured_outputs={"choice": ["A"]}) == ("Hm. STOP", "A")
    assert said(structured_outputs={"choice": ["A"]}, reasoning_effort="none") == (None, "A")
    _, prompt = ask.prompter.read(
        CHAT, {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none"}, 0
    )
    assert ask.engine.tokenizer.decode(prompt.tolist()).split() == ["Hi<think>", "</think>"]


def test_calls_are_parsed_with_the_schemas_types(ask):
    choice = ask.chat("[call]", tools=TOOLS)["choices"][0]
    calls = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", "Looking.")
    assert [json.loads(call["function"]["arguments"]) for call in calls] == [{"zip": "0150", "days": 2}] * 2
    assert len({call["id"] for call in calls}) == 2
    assert len(ask.chat("[call]", tools=TOOLS, parallel_tool_calls=False)["choices"][0]["message"]["tool_calls"]) == 1


def test_strict_tools_leave_the_model_free_to_talk_or_to_call(ask):
    strict = [{"type": "function", "function": {"name": "find", "parameters": PARAMETERS, "strict": True}}]
    assert ask.chat("[mumble]", tools=strict)["choices"][0]["message"]["content"] == "Mm"
    message = ask.chat("[call]", tools=strict, temperature=0.1, seed=0)["choices"][0]["message"]
    assert all(
        jsonschema_rs.is_valid(PARAMETERS, json.loads(c["function"]["arguments"])) for c in message["tool_calls"]
    )


def test_what_is_no_call_of_a_given_tool_stays_text(ask):
    for body in (ask.chat("[unknown]", tools=TOOLS), ask.chat("[call]", tools=TOOLS, tool_choice="none")):
        assert "tool_calls" not in body["choices"][0]["message"]
        assert "<tool_call>" in body["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("choice", "names"),
    [("required", {"find", "stop"}), ({"type": "function", "function": {"name": "find"}}, {"find"})],
)
def test_a_required_call_is_enforced(babble, choice, names):
    sampled = {"n": 12, "temperature": 2, "seed": 0, "parallel_tool_calls": False}
    choices = babble.chat("Hi", tools=TOOLS, tool_choice=choice, **sampled)["choices"]
    calls = [call["function"] for each in choices for call in each["message"]["tool_calls"]]
    assert ({call["name"] for call in calls}, len(calls)) == (names, 12)
    for call in calls:
        schema = PARAMETERS if call["name"] == "find" else {"const": {}}
        assert jsonschema_rs.is_valid(schema, json.loads(call["arguments"]))


def test_a_strict_tool_that_cannot_be_enforced_fails_by_name(babble):
    parameters = {"properties": {"a": {"type": "string", "format": "shoe-size"}}}
    with pytest.raises(RequestError, match=r"'tools'.*format"):
        babble.chat(
            "Hi", tools=[{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]
        )


@pytest.mark.parametrize(
    ("text", "whole", "arguments"),
    [
        (
            '<tool_call>{"name": "find", "arguments": {"zip": "</tool_call>"}}</tool_call>',
            True,
            {"zip": "</tool_call>"},
        ),
        ('<tool_call>{"name": "find", "arguments": "{\\"days\\": 1}"}', True, {"days": 1}),
        ('<tool_call>{"name": "find", "arguments": {}}', False, None),
        ('<tool_call>{"name": "find", "arguments": {"days": NaN}}</tool_call>', True, None),
        ('<tool_call>{"name": "find", "arguments": {"days": 1e999}}</tool_call>', True, None),
        ("<tool_call><function=find><parameter=days>1e999</parameter></function>", True, {"days": "1e999"}),
        ("<tool_call>[1]</tool_call>", True, None),
        ("<tool_call><function=find><parameter=zip>\n a\nb\n\n</parameter></function>", True, {"zip": " a\nb\n"}),
        ("<tool_call><function=find><parameter=days>\nTrue\n</parameter></function>", True, {"days": True}),
        ("<tool_call><function=find><parameter=unit>\nnull\n</parameter></function>", True, {"unit": None}),
        ("<tool_call><function=find><parameter=days>\n1", True, None),
    ],
)
def test_odd_calls(text, whole, arguments):
    style = CallFormat.XML if "<function" in text else CallFormat.JSON
    said, calls = parse_calls(text, style, {"find": text_parameters(PARAMETERS)}, whole=whole)
    assert (said, [json.loads(call.arguments) for call in calls]) == (
        (text, []) if arguments is None else ("", [arguments])
    )
