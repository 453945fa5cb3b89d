"""SmolLM2-135M-Instruct, downloaded and converted as for a user."""

from datetime import UTC, datetime

import pytest
import torch
import transformers

from prefixq_engine.text.chat.template import ChatTemplate
from prefixq_engine.weights.gguf_file import read_gguf
from prefixq_engine.weights.source import resolve
from tests.support.engines import complete, load, logprobs, request
from tests.support.tiny_models import hf_logprobs

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def path():
    return resolve(REPO)


@pytest.fixture(scope="module")
def engine(path):
    return load(path)


@pytest.fixture(scope="module")
def reference_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REPO)


@pytest.mark.parametrize(
    "text", ["Done.<|im_end|>\n", "  two  spaces\n\n\tand a tab ", "it's 12345.67 €", "日本語 🦙 naïve", "x  1  \n 2"]
)
def test_text_is_tokenised_as_by_transformers(engine, reference_tokenizer, text):
    expected = reference_tokenizer.backend_tokenizer.from_pretrained(REPO).encode(text).ids
    assert engine.tokenizer.encode(text).tolist() == expected


def test_chat_answers_agree_with_transformers(path, engine, reference_tokenizer):
    template = ChatTemplate(read_gguf(path).metadata["tokenizer.chat_template"], engine.tokenizer.marker_texts)
    chats = [[{"role": "user", "content": f"What is the capital of {land}?"}] for land in ("France", "Japan")]
    prompts = [engine.tokenizer.encode(template.render(chat, datetime.now(UTC), {})).tolist() for chat in chats]
    answers = complete(engine, [request(*each, 24, ignore_eos=False) for each in enumerate(prompts)])

    model = transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)
    for chat, prompt, answer in zip(chats, prompts, answers, strict=True):
        assert prompt == reference_tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        expected, best = hf_logprobs(model, prompt, answer.tokens)
        assert answer.tokens == best
        assert logprobs(answer) == pytest.approx(expected, abs=2e-3)
    assert (answers[0].text, answers[0].finish_reason) == ("The capital of France is Paris.", "stop")


def test_a_downloaded_model_is_found_without_the_network(path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert resolve(REPO) == path
