"""Small embedding models, and what transformers makes of their inputs."""

import torch
from gguf import PoolingType

from prefixq_engine.request import Pooling, Request
from prefixq_engine.tokens import as_tokens
from tests.support.tiny_models import END_OF_TEXT, gguf_parts, tokenizer_metadata, write_gguf


def embedded(key, prompt, pooling, **options):
    return Request(key, as_tokens(prompt), 0, pooling=Pooling(pooling), **options)


def hf_embedding(model, tokens, pooling, dimensions=None):
    with torch.no_grad():
        states = model.base_model(torch.tensor([list(tokens)])).last_hidden_state[0]
    pooled = states[-1] if pooling == "last" else states.mean(0)
    return torch.nn.functional.normalize(pooled[:dimensions], dim=0).tolist()


def write_embedder(path, model, pooling=PoolingType.LAST, *, output_layer=False):
    """As llama.cpp converts Qwen3-Embedding: it names its pooling, and appends <|endoftext|> to a text."""
    metadata, tensors = gguf_parts(model)
    metadata[f"{metadata['general.architecture']}.pooling_type"] = pooling.value
    metadata |= tokenizer_metadata(eos_token_id=END_OF_TEXT, add_eos_token=True)
    if not output_layer:
        del tensors["output.weight"]
    return write_gguf(path, metadata, tensors)
