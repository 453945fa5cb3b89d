import io
import json

import pytest

from prefixq.protocol.batch_file import read_lines
from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.endpoints.completions import Completions
from prefixq.protocol.endpoints.registry import URLS
from prefixq.protocol.errors import RequestError
from prefixq.protocol.requests import Options
from prefixq.protocol.shape import validated
from prefixq.protocol.submissions import BatchSubmission, JobSubmission

MESSAGES = [{"role": "user", "content": "Hi"}]
CALL = {"function": {"name": "f", "arguments": "{}"}}
LARGE_CALL = {"function": {"name": "f", "arguments": str([7] * 300_000)}}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"stream": True}, "stream"),
        ({"n": 129}, "'n'"),
        ({"best_of": 2}, "best_of"),
        ({"echo": True}, "echo"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"yes": 5}}, "logit_bias"),
        ({"response_format": {"type": "json_schema"}}, "response_format.*json_schema"),
        ({"structured_outputs": {"grammar": "root ::= x"}}, "grammar"),
        ({"structured_outputs": {"choice": []}}, "choice"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "not both"),
        ({"tool_choice": "required"}, "needs 'tools'"),
        ({"tool_choice": "any"}, "'tool_choice'.*required"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"grammar": "start: x"}, "grammar"),
        ({"temprature": 0}, "temprature"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 8.5}, "max_tokens"),
        ({"max_tokens": float("inf")}, "max_tokens"),
        ({"max_tokens": "8"}, "max_tokens"),
        ({"logprobs": 2}, "logprobs"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"reasoning_effort": "much"}, "reasoning_effort"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "'guided_choice' or 'guided_regex', not both"),
        ({"response_format": {"type": "text", "schema": {}}}, "'schema'"),
        ({"tool_choice": {"type": "allowed_tools"}}, "'allowed_tools' needs a 'mode'"),
        ({"functions": [{"name": "f"}], "function_call": {"name": "g"}}, "'function_call' names 'g'"),
        ({"functions": [{"name": "f"}], "tool_choice": "required"}, "not both"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "only one"),
        ({"continue_final_message": False, "chat_template_kwargs": {"continue_final_message": True}}, "give it once"),
        ({"continue_final_message": True, "messages": [{"role": "assistant", "tool_calls": [CALL]}]}, "tool_calls"),
        ({"stop": [1]}, "stop"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, r"messages\[0\].*object"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"messages": MESSAGES * 50_001}, "'messages'.*50,000 messages"),
        ({"messages": [{"role": "user", "content": [{}] * 50_001}]}, "content.*50,000 parts"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}] * 25_001}] * 2}, "50,000 tool calls"),
        ({"messages": [{"role": "assistant", "tool_calls": [LARGE_CALL]}] * 2}, "arguments.*500,000 values"),
        ({"structured_outputs": {"json": "[" + "{}," * 500_000 + "{}]"}}, "structured_outputs.*500,000 objects"),
        ({"logit_bias": dict.fromkeys(map(str, range(4097)), "wrong")}, "'logit_bias'.*4,096 entries"),
        (dict.fromkeys(map(str, range(300)), 1), "256 fields"),
    ],
)
def test_an_option_that_is_wrong_or_unsupported_is_refused_by_name(options, named):
    with pytest.raises(RequestError, match=named):
        Chat().parse({"messages": MESSAGES} | options)


def test_a_request_has_a_limit_of_prompts():
    assert len(Completions().parse({"prompt": [[1]] * 2048}).prompts) == 2048
    with pytest.raises(RequestError, match="at most 2,048 prompts"):
        Completions().parse({"prompt": [""] * 2049})


def test_nulls_neutral_values_and_harmless_fields_change_nothing():
    extras = {"n": 1, "stream": False, "presence_penalty": 0.0, "user": "u", "seed": None, "tools": None, "audio": None}
    extras |= {"store": True, "metadata": {"a": "b"}, "service_tier": "flex", "tool_choice": "none", "echo": False}
    assert Chat().parse({"messages": MESSAGES} | extras).options() == Options()


def test_a_completion_takes_one_for_true_and_no_other_number():
    def options(**fields):
        return Completions().parse({"prompt": "Hi"} | fields).options()

    assert options(echo=1, logprobs=1.0) == options(echo=True, logprobs=1)
    assert (options(logprobs=True), options(logprobs=False)) == (options(logprobs=0), options())
    with pytest.raises(RequestError, match="'echo'"):
        options(echo=2)


@pytest.mark.parametrize("url", URLS)
def test_azures_url_is_taken_as_the_usual_one(url):
    line = {"custom_id": "1", "method": "POST", "url": url.removeprefix("/v1"), "body": {}}
    assert validated(JobSubmission, line).url == url
    assert validated(BatchSubmission, {"input_file_id": "f", "endpoint": line["url"]}).endpoint == url
    for endpoint in (None, url):
        assert [entry.url for entry in read_lines(io.BytesIO(json.dumps(line).encode()), endpoint)] == [url]


def test_both_endpoints_spellings_become_the_same_options():
    chat = {"messages": MESSAGES, "max_completion_tokens": 7, "logprobs": True, "top_logprobs": 2, "stop": "x"}
    completion = {"prompt": [[1, 2]], "max_tokens": 7, "logprobs": 2, "stop": ["x"]}
    expected = Options(max_tokens=7, top_logprobs=2, stop=["x"])
    assert Chat().parse(chat).options() == Completions().parse(completion).options() == expected
