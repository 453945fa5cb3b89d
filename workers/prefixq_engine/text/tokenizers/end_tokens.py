"""Which tokens end an answer. Files often declare too few, so they are also found by spelling, as in llama.cpp."""

from collections.abc import Mapping
from typing import Any

END_MARKERS = frozenset(
    {
        "<|im_end|>",
        "<|endoftext|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<|calls|>",
        "<|flush|>",
        "<end_of_turn>",
        "<end_of_utterance>",
        "<turn|>",
        "<|tool_response>",
        "<|END_OF_TURN_TOKEN|>",
        "<eos>",
        "</s>",
        "<EOT>",
        "_<EOT>",
        "[EOT]",
        "[EOS]",
        "[e~[",
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
    }
)
FILL_IN_MARKERS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
"""A model of code writes these where a file ends. The spellings apply where the file declares no id for the role."""


def declared_end_tokens(fields: Mapping[str, Any]) -> set[int]:
    """Returns the ids that the `tokenizer.ggml.*` fields give for the end of a sequence, turn, message or file."""
    declared = [fields.get(f"{role}_token_id", -1) for role in ("eos", "eot", "eom", *FILL_IN_MARKERS)]
    declared += fields.get("eos_token_ids", [])  # Ollama's files list them.
    return {index for index in declared if 0 <= index < len(fields["tokens"])}


def end_markers(fields: Mapping[str, Any], ids: Mapping[str, int]) -> set[str]:
    """Returns the spellings in the vocabulary `ids` that end an answer, whatever type the file gives them."""
    markers = set(END_MARKERS)
    for role, spellings in FILL_IN_MARKERS.items():
        if f"{role}_token_id" not in fields:
            markers.update(spellings)
    markers = {text for text in markers if text in ids}
    if "<eos>" in markers:  # Gemma has </s> as one of many HTML tags.
        markers.discard("</s>")
    if markers >= {"<|return|>", "<|call|>"} or markers >= {"<|flush|>", "<|calls|>"}:
        markers.discard("<|end|>")  # Here it ends a part of the answer, such as the thinking.
    return markers
