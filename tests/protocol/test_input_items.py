import pytest

from prefixq.protocol.endpoints.input_items import MAX_ITEMS, MAX_PARTS, Input, as_messages
from prefixq.protocol.errors import RequestError
from prefixq.protocol.shape import Shape, validated


class Body(Shape):
    input: Input


def messages_of(items):
    return as_messages(validated(Body, {"input": items}).input)


def user(content):
    return {"role": "user", "content": content}


def call(call_id, arguments="{}"):
    return {"type": "function_call", "call_id": call_id, "name": "look", "arguments": arguments}


def chat_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_a_string_is_what_the_user_says():
    assert messages_of("Hello") == [user("Hello")]


def test_parts_become_lines_of_one_text():
    text = {"type": "input_text", "text": "Read:", "prompt_cache_breakpoint": {"mode": "explicit"}}
    data = {"type": "input_json", "data": {"town": "Tromsø", "rain": None}}
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    assert messages_of([{"type": "message", "role": "developer", "content": [text]}, user([text, data]), refusal]) == [
        {"role": "developer", "content": "Read:"},
        user('Read:\n{"town": "Tromsø", "rain": null}'),
        {"role": "assistant", "content": "No."},
    ]


def test_reasoning_text_and_calls_make_one_message_of_the_assistant():
    said = {"type": "output_text", "text": "Looking.", "annotations": [], "logprobs": []}
    items = [
        user("Rain?"),
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "id": "msg_1", "status": "completed", "role": "assistant", "content": [said]},
        call("a", '{"town": "Oslo"}'),
        {"type": "custom_tool_call", "call_id": "b", "name": "shell", "input": "ls"},
        {"type": "function_call_output", "call_id": "a", "output": "Yes."},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "a.txt"}]},
        {"type": "reasoning", "id": "rs_2", "summary": [{"type": "summary_text", "text": "Wet."}]},
        {"role": "assistant", "content": "It rains."},
        {"role": "assistant", "content": "Take a coat."},
        {"type": "reasoning", "id": "rs_3", "summary": [], "encrypted_content": "gAAAA"},
    ]
    calls = [chat_call("a", "look", '{"town": "Oslo"}'), chat_call("b", "shell", '{"input": "ls"}')]
    assert messages_of(items) == [
        user("Rain?"),
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Yes."},
        {"role": "tool", "tool_call_id": "b", "content": "a.txt"},
        {"role": "assistant", "content": "It rains.", "reasoning_content": "Wet."},
        {"role": "assistant", "content": "Take a coat."},
    ]


@pytest.mark.parametrize(
    ("items", "param", "words"),
    [
        (7, "input", "a string or a list"),
        ([], "input", "at least 1"),
        (["Hello"], "input[0]", "an object"),
        ([user("a"), {"role": "tool", "content": "b"}], "input[1].role", "'assistant'"),
        ([{"role": "user"}], "input[0].content", "required"),
        ([user([{"text": "a"}])], "input[0].content[0]", "'type'"),
        ([user([{"type": "input_text", "text": 7}])], "input[0].content[0].text", "string"),
        ([user([{"type": "input_json", "data": 7}])], "input[0].content[0].data", "an object or a list"),
        ([user([{"type": "input_image", "image_url": "data:"}])], "input[0].content[0]", "'input_image'"),
        ([user([{"type": "input_file", "file_id": "f"}])], "input[0].content[0]", "'input_file'"),
        ([user([{"type": "input_audio"}])], "input[0].content[0]", "'input_audio'"),
        ([{"type": "item_reference", "id": "msg_1"}], "input[0]", "'item_reference'"),
        ([{"type": "web_search_call", "id": "ws_1"}], "input[0]", "'web_search_call'"),
        ([{"type": ["message"]}], "input[0]", "not supported"),
        ([{"type": "function_call_output", "call_id": "a", "output": ""}], "input", "send that call before it"),
        ([{}] * (MAX_ITEMS + 1), "input", "at most 50,000"),
        ([user([{}] * (MAX_PARTS + 1))], "input[0].content", "at most 50,000"),
        ([call("a", "[" + "0," * 300_000 + "0]")] * 2, "input", "more than 500,000 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_input_is_refused_with_its_path(items, param, words):
    with pytest.raises(RequestError, match=words) as refusal:
        messages_of(items)
    assert refusal.value.param == param
