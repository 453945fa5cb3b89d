"""The memory that a model's weights take on the host."""

from dataclasses import replace

from prefixq_engine.weights.gguf_file import GGUFFile
from prefixq_engine.weights.matrix import kept_type


def float32_bytes(file: GGUFFile) -> int:
    """Expanded to float32. An embedding that is also the output layer is then held in two layouts."""
    elements = sum(tensor.elements for tensor in file.tensors.values())
    if "output.weight" not in file.tensors:
        elements += file.tensors["token_embd.weight"].elements
    return 4 * elements


def quantised_bytes(file: GGUFFile) -> int:
    """In the layouts of the CPU's kernels, which take up to a thirtieth more than the file's."""
    return sum(replace(tensor, type=kept_type(tensor)).size for tensor in file.tensors.values()) * 31 // 30
