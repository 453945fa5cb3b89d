import pytest

from prefixq_engine.text.chat.messages import MessageStarts
from prefixq_engine.text.tokenizers.tokenizer import Tokenizer
from tests.support.tiny_models import tokenizer_metadata

BETWEEN_MESSAGES = {
    "ChatML": ["<|im_end|>", "\n", "<|im_start|>", "assistant\n"],
    "Llama 3": ["<|eot_id|>", "<|start_header_id|>", "user", "<|end_header_id|>", "\n\n"],
    "Gemma 3": ["<end_of_turn>", "\n", "<start_of_turn>", "model\n"],
    "Gemma 4": ["<turn|>", "\n", "<|turn>", "user\n"],
    "Command": ["<|END_OF_TURN_TOKEN|>", "<|START_OF_TURN_TOKEN|>", "<|USER_TOKEN|>"],
    "no header": ["</s>"],
}


@pytest.mark.parametrize("family", BETWEEN_MESSAGES)
def test_a_message_starts_behind_its_header(family):
    metadata, between = tokenizer_metadata(), "".join(BETWEEN_MESSAGES[family])
    markers = [part for part in BETWEEN_MESSAGES[family] if part.startswith("<")]
    metadata["tokenizer.ggml.tokens"] += markers
    metadata["tokenizer.ggml.token_type"] += [3] * len(markers)
    tokenizer = Tokenizer(metadata)
    tokens = tokenizer.encode(f"One.{between}Two\nlines{between}")
    assert MessageStarts(tokenizer)(tokens) == [len(tokenizer.encode(f"One.{between}")), len(tokens)]
