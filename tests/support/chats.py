"""Chat templates and vocabularies with the habits of real ones, and the prompts that a request gets from them."""

from prefixq_worker.dispatch.prompter import Prompter
from tests.support.tiny_models import tokenizer_metadata

THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Use <tool_call></tool_call><|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and not loop.last %}{{ m.content.split('</think>')[-1] | trim }}"
    "{% elif m.content.startswith('<tool_response>') %}(a result){% else %}{{ m.content | trim }}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
"""Like Qwen's, it trims, drops earlier thinking, and looks for tool results in a user's message."""
ADDED_TOKENS = {
    **dict.fromkeys(["</think>", "<tool_call>", "</tool_call>", "<tool_response>", "<td>", "\n\n\n"], 4),
    "<|user|>": 3,
}


def vocabulary(**changes):
    """The tiny models' tokenizer, with `ADDED_TOKENS`."""
    plain = tokenizer_metadata()
    tokens = plain["tokenizer.ggml.tokens"] + list(ADDED_TOKENS)
    types = plain["tokenizer.ggml.token_type"] + list(ADDED_TOKENS.values())
    return tokenizer_metadata(tokens=tokens, token_type=types, **changes)


def sentence_piece_vocabulary():
    """It has every beginning of every marker, so merges alone would lead to the markers."""
    special = {"<unk>": 2, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4} | ADDED_TOKENS
    pieces = {text[:length] for text in special for length in range(1, len(text))} | set("".join(special)) | {"▁"}
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(pieces)]
    fields = {"model": "llama", "tokens": tokens, "add_bos_token": False}
    fields["token_type"] = [*special.values()] + [6] * 256 + [1] * len(pieces)
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def message(role, content, **fields):
    return {"role": role, "content": content} | fields


class Prompting:
    def __init__(self, template=THINKING_TEMPLATE, metadata=None):
        self._prompter = Prompter((metadata or vocabulary()) | {"tokenizer.chat_template": template}, 4096)
        self.tokenizer = self._prompter.tokenizer

    def read(self, *messages, **options):
        return self._prompter.read("/v1/chat/completions", {"messages": list(messages)} | options, 0)

    def tokens(self, *messages, **options):
        return self.read(*messages, **options)[1].tolist()

    def shown(self, *messages, **options):
        """The prompt's text, with each special token between « and »."""
        special = set(self.tokenizer.special_tokens.ids.values())
        spelt = [(token, self.tokenizer.spelling(token)) for token in self.tokens(*messages, **options)]
        return b"".join("«%s»".encode() % text if token in special else text for token, text in spelt).decode()
