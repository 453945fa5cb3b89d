import pytest

from prefixq.protocol.errors import RequestError
from tests.support.bodies import Answering
from tests.support.chats import Prompting, message
from tests.support.tiny_models import write_speaker

HI = message("user", "Hi")
SCHEMA = {"type": "object", "properties": {"v": {"type": "boolean"}}, "required": ["v"], "additionalProperties": False}
FUNCTIONS = [{"name": "find"}, {"name": "stop"}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
# The prompt ends with the user's text, which starts a script. There is no switch for thinking.
TEMPLATE = "{% if tools %}{{ tools | tojson }} Use <tool_call></tool_call>{% endif %}{{ messages[-1].content }}"
CALL = '<tool_call>\n{"name": "find", "arguments": {}}\n</tool_call>'


@pytest.fixture(scope="module")
def chat():
    return Prompting()


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    scripts = [["[ponder]", "<think>", "Hm.", "</think>", "Yes."], ["[call]", CALL], ["[mumble]", "Mm"]]
    return Answering(write_speaker(tmp_path_factory.mktemp("speaker") / "model.gguf", scripts, TEMPLATE))


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}}


@pytest.mark.parametrize(
    ("spelling", "usual"),
    [
        ({"guided_choice": ["Yes", "No"]}, {"structured_outputs": {"choice": ["Yes", "No"]}}),
        ({"guided_regex": "a+", "guided_decoding_backend": "outlines"}, {"structured_outputs": {"regex": "a+"}}),
        ({"guided_json": '{"type": "array"}'}, {"structured_outputs": {"json": {"type": "array"}}}),
        ({"json_schema": SCHEMA}, {"structured_outputs": {"json": SCHEMA}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"structured_outputs": {"json": SCHEMA}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "any"}}},
            {"response_format": {"type": "json_object"}},
        ),
        ({"max_tokens": 8.0, "n": 2.0, "seed": -1.0}, {"max_tokens": 8, "n": 2, "seed": -1}),
        ({"max_completion_tokens": 8.0, "ignore_eos": 0}, {"max_tokens": 8}),
        ({"logprobs": 1, "top_logprobs": 2.0}, {"logprobs": True, "top_logprobs": 2}),
        ({"prediction": {"type": "content", "content": "Hello"}, "verbosity": "low", "min_tokens": 0}, {}),
        ({"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}}, {}),
        ({"messages": [message("user", [{"type": "text", "text": "Hi", "prompt_cache_breakpoint": {}}])]}, {}),
        (allowing("required", "find", "stop"), {"tools": TOOLS, "tool_choice": "required"}),
        (allowing("auto"), {"tools": TOOLS, "tool_choice": "none"}),
    ],
)
def test_another_spelling_gives_the_same_job(chat, spelling, usual):
    assert chat.read(HI, **spelling)[0] == chat.read(HI, **usual)[0]
    assert chat.tokens(HI, **spelling) == chat.tokens(HI, **usual)


def test_refusals_and_function_calls_in_the_history_reach_the_template(chat):
    call = {"name": "find", "arguments": "{}"}
    spelt = [message("assistant", None, function_call=call), message("function", "Snow.", name="find")]
    spelt += [message("assistant", None, refusal="No."), message("assistant", [{"type": "refusal", "refusal": "No."}])]
    usual = [message("assistant", None, tool_calls=[{"function": call}]), message("tool", "Snow.")]
    usual += [message("assistant", "No.")] * 2
    assert chat.tokens(*spelt, functions=FUNCTIONS) == chat.tokens(*usual, tools=TOOLS)


def test_an_error_names_the_option_as_it_was_spelt(chat):
    with pytest.raises(RequestError, match="Invalid 'guided_regex'"):
        chat.read(HI, guided_regex="(")


def test_effort_and_verbosity_reach_the_template():
    chat = Prompting("{{ reasoning_effort }} {{ enable_thinking }} {{ verbosity }}{{ messages[0].content }}")
    assert chat.shown(HI, reasoning_effort="high", verbosity="low") == "high True lowHi"
    assert chat.shown(HI, reasoning_effort="none") == "none False Hi"
    assert chat.shown(HI, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == "low False Hi"


def test_no_effort_turns_thinking_off_with_any_template(chat, ask):
    switched_off = chat.tokens(HI, chat_template_kwargs={"enable_thinking": False})
    assert chat.tokens(HI, reasoning_effort="none") == switched_off

    always_opens = Prompting("{{ messages[0].content }}{{ '<think>\n' }}")
    assert always_opens.shown(HI, reasoning_effort="none") == "Hi«<think>»\n\n«</think>»\n\n"
    assert always_opens.read(HI, reasoning_effort="none")[0].thinking is None

    assert ask.chat("[ponder]", reasoning_effort="low")["choices"][0]["message"]["reasoning_content"] == "Hm."
    choice = ask.chat("[ponder]", reasoning_effort="none", max_tokens=3, return_token_ids=True)["choices"][0]
    assert "reasoning_content" not in choice["message"]
    assert ask.engine.tokenizer.special("<think>") not in choice["token_ids"]


def test_only_allowed_tools_are_called_though_the_prompt_shows_all(chat, ask):
    def reply(text, options):
        return ask.chat(text, parallel_tool_calls=False, max_tokens=60, **options)["choices"][0]["message"]

    assert chat.tokens(HI, **allowing("auto", "stop")) == chat.tokens(HI, tools=TOOLS)
    assert reply("[mumble]", allowing("auto", "stop"))["content"] == "Mm"
    assert reply("[call]", allowing("auto", "find"))["tool_calls"][0]["function"]["name"] == "find"
    assert "find" not in str(reply("[call]", allowing("auto", "stop")))
    assert reply("[call]", allowing("required", "stop"))["tool_calls"][0]["function"]["name"] == "stop"


@pytest.mark.parametrize(("options", "name"), [({}, "find"), ({"function_call": {"name": "stop"}}, "stop")])
def test_functions_are_answered_with_a_function_call(ask, options, name):
    choice = ask.chat("[call]", functions=FUNCTIONS, **options)["choices"][0]
    assert choice["finish_reason"] == "function_call"
    assert choice["message"]["function_call"] == {"name": name, "arguments": "{}"}
    assert "tool_calls" not in choice["message"]
