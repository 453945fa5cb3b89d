"""The memory that a model's weights take on the host."""

from dataclasses import replace

from gguf import GGML_QUANT_SIZES

from prefixq_engine.weights.blocks import FORMATS
from prefixq_engine.weights.gguf_file import GGUFFile, StoredTensor
from prefixq_engine.weights.matrix import CODEBOOK_TYPES, kept_type


def float32_bytes(file: GGUFFile) -> int:
    """Expanded to float32. An embedding that is also the output layer is then held in two layouts."""
    elements = sum(tensor.elements for tensor in file.tensors.values())
    if "output.weight" not in file.tensors:
        elements += file.tensors["token_embd.weight"].elements
    return 4 * elements


def quantised_bytes(file: GGUFFile) -> int:
    """In the layouts of the CPU's kernels."""
    return sum(map(_packed_bytes, file.tensors.values()))


def _packed_bytes(tensor: StoredTensor) -> int:
    """A type without a codebook takes up to a thirtieth more than in a file."""
    if tensor.type not in CODEBOOK_TYPES:
        return replace(tensor, type=kept_type(tensor)).size * 31 // 30
    form = FORMATS[tensor.type]
    span, _ = GGML_QUANT_SIZES[tensor.type]
    code_bits = span * form.low_bits + span // form.high_run * form.high_bits
    scale_bits = 16 + span // form.group * 4
    return tensor.elements // span * (code_bits + scale_bits) // 8
