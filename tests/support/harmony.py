"""A vocabulary and a template in the shape of Harmony."""

from tests.support.tiny_models import tokenizer_metadata

MARKERS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
TEMPLATE = (
    "<|start|>system<|message|>Effort {{ reasoning_effort | default('medium') }}"
    "{% for tool in tools or [] %}, {{ tool.function.name + ': ' + tool.function.description }}{% endfor %}<|end|>"
    "{% set called = namespace(name='') %}"
    "{% for m in messages %}"
    "{% if m.tool_calls %}{% set called.name = m.tool_calls[0].function.name %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ called.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>functions.{{ called.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
"""Like gpt-oss's, it shows a message's first call alone, and names each result after the last call."""


def vocabulary(marker_type=3):
    plain = tokenizer_metadata()
    tokens = plain["tokenizer.ggml.tokens"] + MARKERS
    types = plain["tokenizer.ggml.token_type"] + [marker_type] * len(MARKERS)
    return tokenizer_metadata(tokens=tokens, token_type=types) | {"tokenizer.chat_template": TEMPLATE}
