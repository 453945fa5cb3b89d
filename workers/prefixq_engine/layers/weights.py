"""Hands a model its tensors by name, checked against the shapes that it expects."""

from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from prefixq_engine.backends.interface import Backend
from prefixq_engine.backends.operations import Linear
from prefixq_engine.errors import ModelError
from prefixq_engine.weights.gguf_file import GGUFFile, StoredTensor
from prefixq_engine.weights.matrix import Matrix


class Weights:
    """Each method that reads a tensor raises ModelError if it is missing, or has another shape."""

    def __init__(self, file: GGUFFile, backend: Backend) -> None:
        self.file = file
        self.backend = backend
        self.width: int = file.require("embedding_length")
        self._unused = set(file.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.file.tensors

    def of_layer(self, layer: int) -> "Weights":
        """The same weights, for the device that holds this layer. All of a layer's parts must be read from these."""
        own = copy(self)
        own.backend = self.backend.of_layer(layer)
        return own

    def tensor(self, name: str, *shape: int) -> Tensor:
        """In float32, on the host. A size of -1 stands for any."""
        return torch.from_numpy(self._stored(name, shape).dequantize())

    def matrix(self, name: str, *shape: int) -> Matrix:
        """Still in its file, for a backend to lay out."""
        return Matrix.of(self._stored(name, shape))

    def _stored(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self.file.tensors.get(name)
        if stored is None:
            raise ModelError(f"{self.file.paths[0]} lacks the tensor {name}; convert or download the model again")
        # llama.cpp's tools, such as its quantiser, leave out outer dimensions of size 1.
        whole = (1,) * (len(shape) - len(stored.shape)) + stored.shape
        sizes = zip(shape, whole, strict=False)
        if len(shape) != len(whole) or any(wanted not in (-1, found) for wanted, found in sizes):
            raise ModelError(
                f"{self.file.paths[0]}: tensor {name} has shape {stored.shape}, but the metadata implies {shape}; "
                "convert the model again"
            )
        self._unused.discard(name)
        return replace(stored, shape=whole)

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.tensor(name, *shape) if name in self else None

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """From NAME.weight, and NAME.bias if there is one."""
        matrix = self.matrix(f"{name}.weight", outputs, inputs)
        return self.backend.linear(matrix, self.optional(f"{name}.bias", matrix.outputs))

    def skip(self, prefix: str) -> None:
        """Name tensors that take no part in the answer."""
        self._unused -= {name for name in self._unused if name.startswith(prefix)}

    def refuse_unused(self) -> None:
        """Raises ModelError for a tensor that no layer took: its arithmetic would silently be left out."""
        if self._unused:
            raise ModelError(
                f"{self.file.paths[0]} has tensors that this {self.file.architecture} implementation does not use "
                f"({', '.join(sorted(self._unused)[:3])}); this variant of the architecture is not supported"
            )
