"""The output layer leaves out the logits that a constraint does not allow, and no answer shows it."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from prefixq_engine.backends.cpu.backend import CpuBackend
from prefixq_engine.backends.cpu.graphs import MOST_ROWS
from prefixq_engine.backends.cpu.library import Library, find_library, supported_instructions
from prefixq_engine.backends.cpu.packing import PANEL
from prefixq_engine.backends.interface import Backend
from prefixq_engine.request import Completion, Failure, Sampling
from prefixq_engine.text.chat.thinking import Thinking
from prefixq_engine.text.grammars.grammar import Grammar
from tests.support.engines import complete, load, request
from tests.support.quantised import random_matrix
from tests.support.tiny_models import VOCABULARY, gguf_parts, hf_model, write_gguf, write_quantised

CHOICES = [[40, 41, 42], [40, 41, 300], [200], [200, 511, 7]]
FORCED = [[40, 300, 511]]
SCHEMA = {
    "type": "object",
    "properties": {"urgent": {"type": "boolean"}, "note": {"type": "string", "maxLength": 6}},
    "required": ["urgent", "note"],
    "additionalProperties": False,
}
SAMPLINGS = [
    Sampling(),
    Sampling(1.5, seed=1),
    Sampling(2.0, top_k=3, top_p=0.9, seed=2, repetition_penalty=1.3, frequency_penalty=0.5),
    Sampling(logit_bias={200: 1.5, 300: -1, 100: 100}),
]


def asking(key, max_tokens=24, **options):
    return request(key, [5, 6 + key, 7], max_tokens, **{"logprobs": None, "ignore_eos": False} | options)


def mixed_requests():
    grammar = Grammar()
    schema = grammar.text([grammar.json(SCHEMA)])
    forms = [
        {"choices": CHOICES},
        {"choices": CHOICES, "n": 3},
        {"choices": CHOICES, "weigh_choices": True, "n": 2},
        {"choices": CHOICES, "logprobs": 2},
        {"choices": CHOICES, "score_prompt": True},
        {"choices": CHOICES, "thinking": Thinking.POSSIBLE},
        {"grammar": schema},
        {"grammar": 'start: "the invoice " /[0-9]{3}/ " was late " /[a-z]{4}/', "n": 2},
        {"max_tokens": 6},
    ]
    pairs = [(form, sampling) for form in forms for sampling in SAMPLINGS]
    return [asking(3 * index, sampling=sampling, **form) for index, (form, sampling) in enumerate(pairs)]


def timeless(answers):
    assert all(isinstance(answer, Completion) for answer in answers)
    return [replace(answer, started_at=0, first_token_at=0) for answer in answers]


def computed_logits(path, requests):
    """How many the kernels were asked for."""
    engine = load(path, dtype="auto")
    (output_layer,) = engine._runner.model._output._parts
    calls = []
    with engine.backend._library.observed(calls.append):
        complete(engine, requests)
    products = [call.args for call in calls if call.func == engine.backend._library.kernels.matmul]
    return sum(
        rows * part.outputs
        for parts, _, _, _, rows, *_ in products
        for part in parts
        if 0 <= part.data - output_layer.data < VOCABULARY // PANEL * output_layer.panel_bytes
    )


@pytest.mark.parametrize("sequences", [3, 64], ids=["in graphs", "in large steps"])
@pytest.mark.parametrize("name", ["llama", "cohere2", "gemma4_text", "qwen3_5_text"])
def test_answers_in_a_mixed_batch_are_those_of_the_whole_output_layer(quantised, name, sequences, monkeypatch):
    engine = load(quantised(name), dtype="auto", sequences=sequences)
    answers = complete(engine, mixed_requests())
    assert engine.graph_steps or sequences > MOST_ROWS or engine._runner.model.narrows
    monkeypatch.setattr(CpuBackend, "allowed_logits", Backend.allowed_logits)
    expected = complete(load(quantised(name), dtype="auto", sequences=sequences), mixed_requests())
    assert timeless(answers) == timeless(expected)


def test_logprobs_and_choices_probabilities_come_from_whole_rows(llama):
    reporting = asking(0, choices=FORCED, logprobs=0)
    assert computed_logits(llama, [reporting]) == 3 * VOCABULARY
    parting_at_the_end = asking(0, choices=CHOICES[:2], weigh_choices=True)
    assert computed_logits(llama, [parting_at_the_end]) == 2 * PANEL + VOCABULARY


def test_a_forced_token_takes_one_panel_and_a_choice_those_of_its_tokens(llama):
    assert computed_logits(llama, [asking(0, choices=FORCED)]) == 3 * PANEL
    assert computed_logits(llama, [asking(0, choices=[[40], [41], [300]])]) == 2 * PANEL


def test_a_free_answer_in_the_same_step_gets_the_only_whole_rows(llama):
    requests = [asking(0, 3, ignore_eos=True), asking(1, choices=FORCED)]
    assert computed_logits(llama, requests) == 3 * VOCABULARY + 3 * PANEL


def test_an_output_layer_with_more_rows_than_tokens_gives_the_same_choice(tmp_path):
    path = write_quantised(tmp_path / "model.gguf", hf_model("llama", vocab_size=VOCABULARY + 70))
    plain = asking(0, choices=CHOICES)
    answer, expected = complete(load(path, dtype="auto"), [plain, replace(plain, key=1, logprobs=0)])
    assert answer.tokens == expected.tokens


@pytest.mark.parametrize(("tensor", "row"), [("token_embd.weight", 40), ("output.weight", 300)])
def test_a_forced_token_whose_logit_is_not_a_number_fails_its_request_alone(tmp_path, tensor, row):
    metadata, tensors = gguf_parts(hf_model("llama"))
    tensors[tensor][row] = np.nan
    engine = load(write_gguf(tmp_path / "model.gguf", metadata, tensors), dtype="auto")
    bad, good = complete(engine, [asking(0, choices=FORCED), asking(1, choices=[[41, 301]])])
    assert isinstance(bad, Failure)
    assert bad.code == "model_error"
    assert good.tokens == [41, 301]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("name", ["F16", "Q8_0", "Q4_0", "Q6_K", "IQ2_XS"])
def test_allowed_logits_have_the_bits_of_the_whole_product(tmp_path, name, has_bias):
    outputs = 40 * PANEL + 5
    torch.manual_seed(0)
    backend = CpuBackend(Library(find_library(supported_instructions()[0])), "any")
    layer = backend.output_layer(
        random_matrix(tmp_path, name, outputs, 256), torch.randn(outputs) if has_bias else None
    )
    x = torch.randn(20, 256)
    allowed = np.zeros((len(x), 44 * PANEL), bool)
    allowed[range(len(x)), torch.randint(outputs, (len(x),))] = True
    allowed[1, [0, PANEL, outputs - 1, outputs + PANEL]] = True
    allowed[2] = True
    allowed[3] = False
    masks = np.packbits(allowed, axis=1, bitorder="little")
    for rows in ([1], [2], [3], range(len(x))):
        logits = backend.allowed_logits(layer, x, {row: masks[row] for row in rows})
        needed = np.ones((len(x), outputs), bool)
        needed[rows] = allowed[rows, :outputs]
        assert torch.equal(logits[needed], layer(x)[needed])
