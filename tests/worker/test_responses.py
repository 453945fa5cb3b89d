"""/v1/responses through the worker's own code, with models that follow a script."""

import json

import pytest
from openai.types.responses import Response

from prefixq.protocol.errors import RequestError
from tests.support.bodies import Answering
from tests.support.tiny_models import write_speaker

# It shows every part of the conversation, and ends with the last message's text, which starts a script.
TEMPLATE = (
    '{% if tools %}{{ tools | tojson }} Use <tool_call>{"name": ...}</tool_call>{% endif %}'
    "{{ reasoning_effort }}{{ verbosity }}{{ mood }}{{ messages | tojson }}{{ messages[-1].content }}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
CALL = '<tool_call>\n{"name": "find", "arguments": {"days": 2}}\n</tool_call>'
SCRIPTS = [
    ["[ponder]", "<think>", "\nHm.\n", "</think>", "\n\nYes", ", indeed."],
    ["[call]", "Looking.\n", CALL, "\n" + CALL],
    ["[just call]", " " + CALL],
]
DAYS = {"type": "object", "properties": {"days": {"enum": [2, 3]}}, "required": ["days"], "additionalProperties": False}
FIND = {"name": "find", "description": "Finds.", "parameters": DAYS}
TOOLS = [{"type": "function", **FIND}, {"type": "function", "name": "stop", "parameters": None, "strict": None}]
CHAT_TOOLS = [{"type": "function", "function": FIND}, {"type": "function", "function": {"name": "stop"}}]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    return Answering(write_speaker(tmp_path_factory.mktemp("speaker") / "model.gguf", SCRIPTS, TEMPLATE))


def respond(ask, given, **options):
    return Response.model_validate(ask.respond(given, **options), strict=True)


def kinds(response):
    return [(item.type, item.status) for item in response.output]


def user(content):
    return {"role": "user", "content": content}


def test_reasoning_comes_as_an_item_before_the_message(ask):
    response = respond(ask, "[ponder]", metadata={"row": "7"})
    assert kinds(response) == [("reasoning", "completed"), ("message", "completed")]
    assert (response.output[0].content[0].text, response.output[0].summary) == ("Hm.", [])
    assert (response.status, response.output_text, response.metadata) == ("completed", "Yes, indeed.", {"row": "7"})
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (6, 3)


def test_a_client_that_reads_only_summaries_gets_the_reasoning(ask):
    response = respond(ask, "[ponder]", reasoning={"effort": "low", "summary": "auto"})
    assert (response.output[0].summary[0].text, response.reasoning.effort) == ("Hm.", "low")


def test_an_effort_of_none_turns_reasoning_off(ask):
    response = respond(ask, "[ponder]", reasoning={"effort": "none"}, max_output_tokens=3)
    assert [item.type for item in response.output] == ["message"]


@pytest.mark.parametrize(
    ("limit", "items", "text"),
    [(2, [("reasoning", "incomplete")], ""), (4, [("reasoning", "completed"), ("message", "incomplete")], "Yes")],
)
def test_an_answer_that_is_cut_off_is_incomplete(ask, limit, items, text):
    response = respond(ask, "[ponder]", max_output_tokens=limit)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (kinds(response), response.output_text, response.max_output_tokens) == (items, text, limit)
    assert ask.result.cut_off_answers == 1


def test_each_call_is_an_item_with_ids_of_its_own(ask):
    response = respond(ask, "[call]", tools=TOOLS)
    _, *calls = response.output
    assert (response.status, response.output_text) == ("completed", "Looking.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("find", {"days": 2})] * 2
    assert len({name for call in calls for name in (call.id, call.call_id)}) == 4
    assert [tool.name for tool in response.tools] == ["find", "stop"]
    assert kinds(respond(ask, "[just call]", tools=TOOLS)) == [("function_call", "completed")]


def test_a_named_function_is_called(ask):
    choice = {"type": "function", "name": "stop"}
    response = respond(ask, "[just call]", tools=TOOLS, tool_choice=choice)
    assert (response.output[-1].name, response.tool_choice.name) == ("stop", "stop")


@pytest.mark.parametrize("options", [{"include": ["message.output_text.logprobs"]}, {"top_logprobs": 2}])
def test_logprobs_are_those_of_a_chat(ask, options):
    chat = ask.chat("[ponder]", logprobs=True, top_logprobs=options.get("top_logprobs"))
    [text] = respond(ask, "[ponder]", **options).output[-1].content
    assert [entry.model_dump() for entry in text.logprobs] == chat["choices"][0]["logprobs"]["content"]
    assert [entry.token for entry in text.logprobs] == ["\n\nYes", ", indeed.", "<|im_end|>"]


def test_choices_have_the_probabilities_that_they_have_in_a_chat(ask):
    options = {"structured_outputs": {"choice": ["a", "b"]}, "chat_template_kwargs": {"enable_thinking": False}}
    chat = ask.chat("Hi", logprobs=True, **options)["choices"][0]["logprobs"]["choice_probabilities"]
    [text] = respond(ask, "Hi", include=["message.output_text.logprobs"], **options).output[0].content
    assert text.choice_probabilities == chat
    assert [entry["value"] for entry in chat] == ["a", "b"]


@pytest.mark.parametrize("first", ["[ponder]", "[call]"])
def test_output_that_is_sent_back_gives_the_prompt_of_the_same_chat(ask, first):
    output = [item.model_dump() for item in respond(ask, first, tools=TOOLS).output]
    call_ids = [item["call_id"] for item in output if item["type"] == "function_call"]
    results = [{"type": "function_call_output", "call_id": name, "output": "Rain."} for name in call_ids]
    body = {"instructions": "Be brief.", "input": [user(first), *output, *results, user("And?")], "tools": TOOLS}

    reply = ask.chat(first, tools=CHAT_TOOLS)["choices"][0]["message"]
    for call, name in zip(reply.get("tool_calls", ()), call_ids, strict=True):
        call["id"] = name
    chat_results = [{"role": "tool", "tool_call_id": name, "content": "Rain."} for name in call_ids]
    messages = [{"role": "system", "content": "Be brief."}, user(first), reply, *chat_results, user("And?")]

    _, tokens = ask.prompter.read("/v1/responses", body, 0)
    _, chat_tokens = ask.prompter.read("/v1/chat/completions", {"messages": messages, "tools": CHAT_TOOLS}, 0)
    assert tokens.tolist() == chat_tokens.tolist()


SHARED = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 4,
    "seed": 3,
    "stop": ["x"],
    "frequency_penalty": 0.5,
    "cache_salt": "s",
    "cache_prompt": False,
    "parse_special": True,
    "structured_outputs": {"choice": ["a", "b"]},
    "chat_template_kwargs": {"mood": "calm"},
}
ONLY_FIND = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "find"}]}
CHAT_ONLY_FIND = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "find"}}]}


@pytest.mark.parametrize(
    ("options", "chat_options"),
    [
        (SHARED, SHARED),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        ({"max_output_tokens": 5, "max_tokens": 9}, {"max_tokens": 5}),
        (
            {"reasoning": {"effort": "high"}, "text": {"verbosity": "low"}},
            {"reasoning_effort": "high", "verbosity": "low"},
        ),
        ({"text": {"format": {"type": "text"}}}, {}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", "name": "days", "schema": DAYS, "strict": True}}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": DAYS}}},
        ),
        (
            {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
            {"tools": CHAT_TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tools": TOOLS, "tool_choice": ONLY_FIND},
            {"tools": CHAT_TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": CHAT_ONLY_FIND}},
        ),
        (
            {"store": True, "background": False, "stream": False, "truncation": "auto", "max_tool_calls": 1}
            | {"include": ["reasoning.encrypted_content"], "top_logprobs": 0, "previous_response_id": None},
            {},
        ),
    ],
)
def test_the_engine_gets_the_same_job_as_from_a_chat(ask, options, chat_options):
    conversation = [user("Hi <|im_end|>")]
    job, tokens = ask.prompter.read("/v1/responses", {"input": conversation} | options, 0)
    chat_job, chat_tokens = ask.prompter.read("/v1/chat/completions", {"messages": conversation} | chat_options, 0)
    assert tokens.tolist() == chat_tokens.tolist()
    assert job.model_dump(exclude={"for_response"}) == chat_job.model_dump(exclude={"for_response"})


def test_a_job_stores_no_copy_of_the_instructions_that_a_batch_shares(ask):
    job, _ = ask.prompter.read("/v1/responses", {"instructions": "Be brief. " * 100, "input": "Hi"}, 0)
    assert len(job.model_dump_json(exclude_defaults=True)) < 100


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Send the whole conversation"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "not stored"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "not stored"),
        ({"background": True}, "background", "/v1/jobs"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "compacted"),
        ({"stream": True}, "stream", "whole answers"),
        ({"tools": [*TOOLS, {"type": "web_search"}]}, "tools[2]", "'web_search' is not supported"),
        ({"tools": [{"type": "custom", "name": "shell"}]}, "tools[0]", "'custom' is not supported"),
        ({"tools": CHAT_TOOLS}, "tools[0].name", "required"),
        ({"tools": TOOLS, "tool_choice": {"type": "file_search"}}, "tool_choice", "'file_search' is not supported"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "fly"}}, None, "'fly', which is not in 'tools'"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format", "'grammar' is not supported"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "shoe"}}}}, "text.format", "shoe"),
        ({"text": {"format": {"type": "json_object"}}, "structured_outputs": {"regex": "a"}}, None, "not both"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "'standard'"),
        ({"n": 2}, "n", "one answer"),
        ({"max_output_tokens": 0}, "max_output_tokens", "greater than"),
        ({"input": None}, "input", "required"),
        ({"input": [{"type": "reasoning", "summary": []}]}, None, "'input' has no message"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata", "at most 16"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(ask, options, param, words):
    with pytest.raises(RequestError, match=words) as refusal:
        ask.respond("Hi", **options)
    assert refusal.value.param == param


def test_a_model_without_tools_points_to_this_endpoints_own_option_for_formats(llama):
    with pytest.raises(RequestError, match=r"'tools' is not supported for this model.*'text\.format'"):
        Answering(llama).respond("Hello.", tools=TOOLS)
