import pytest

from prefixq.protocol.endpoints.chat import Chat
from prefixq.protocol.endpoints.completions import Completions
from prefixq.protocol.errors import RequestError
from prefixq.protocol.requests import Options

MESSAGES = [{"role": "user", "content": "Hi"}]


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
        ({"stop": [1]}, "stop"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, r"messages\[0\].*object"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ],
)
def test_an_option_that_is_wrong_or_unsupported_is_refused_by_name(options, named):
    with pytest.raises(RequestError, match=named):
        Chat().parse({"messages": MESSAGES} | options)


def test_nulls_neutral_values_and_harmless_fields_change_nothing():
    extras = {"n": 1, "stream": False, "presence_penalty": 0.0, "user": "u", "seed": None, "tools": None, "audio": None}
    extras |= {"store": True, "metadata": {"a": "b"}, "service_tier": "flex", "tool_choice": "none", "echo": False}
    assert Chat().parse({"messages": MESSAGES} | extras).options() == Options()


def test_both_endpoints_spellings_become_the_same_options():
    chat = {"messages": MESSAGES, "max_completion_tokens": 7, "logprobs": True, "top_logprobs": 2, "stop": "x"}
    completion = {"prompt": [[1, 2]], "max_tokens": 7, "logprobs": 2, "stop": ["x"]}
    expected = Options(max_tokens=7, top_logprobs=2, stop=["x"])
    assert Chat().parse(chat).options() == Completions().parse(completion).options() == expected
