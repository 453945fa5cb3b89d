"""The metadata and tensor directory of a GGUF model, which may be split over several files.

gguf.GGUFReader builds a NumPy view for every string, which takes seconds on a real vocabulary, and reports a
truncated file as a failed reshape. So the header is parsed here, and the gguf package supplies the rest.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, quants
from numpy.typing import NDArray

from prefixq_engine.errors import ModelError
from prefixq_engine.weights import ollama

MAGIC = b"GGUF"
SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<part>\d{5})-of-(?P<count>\d{5})\.gguf")
NO_OUTPUT_LAYER = "prefixq.no_output_layer"
"""Our converter sets this where the output layer is missing. Without it, a file's is taken to be tied."""
STRING_LENGTH = struct.Struct("<Q")
SCALAR_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT64: "d",
}


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in its file. Its rows are all its dimensions but the last, flattened."""

    name: str
    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    """Outermost dimension first, as in torch."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.elements // self.shape[-1]

    @property
    def size(self) -> int:
        """In bytes."""
        block_elements, block_bytes = GGML_QUANT_SIZES[self.type]
        return self.elements // block_elements * block_bytes

    def check_type(self) -> None:
        """Raises ModelError if `decode` would. Reads nothing."""
        _, block_bytes = GGML_QUANT_SIZES[self.type]
        self.decode(np.zeros((1, block_bytes), np.uint8))

    def dequantize(self) -> NDArray[np.float32]:
        return self.decode(self.read_rows(0, self.rows)).reshape(self.shape)

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Raw bytes, [rows, bytes]. They are read and not mapped, so that they are in memory only once."""
        row_bytes = self.size // self.rows
        offset = self.offset + start * row_bytes
        raw = np.fromfile(self.path, np.uint8, count=(stop - start) * row_bytes, offset=offset)
        return raw.reshape(-1, row_bytes)

    def decode(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        """The weights in what `read_rows` gave. Raises ModelError for a type that cannot be dequantised."""
        try:
            values = quants.dequantize(rows, self.type)
        except NotImplementedError:
            raise ModelError(
                f"{self.path}: tensor {self.name} has type {self.type.name}, which the gguf package cannot "
                "dequantise; use another quantisation, such as Q8_0 or Q4_K_M"
            ) from None
        return values.astype(np.float32, copy=False)


@dataclass(frozen=True)
class GGUFFile:
    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def get(self, key: str, default: Any = None) -> Any:
        """A value under the architecture's name, such as `llama.block_count` for `block_count`."""
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def require(self, key: str) -> Any:
        """As `get`, but raises ModelError if the file lacks the value."""
        value = self.get(key)
        if value is None:
            raise ModelError(f"{self.paths[0]} lacks the metadata {self.architecture}.{key}; convert the model again")
        return value

    def of_layer(self, key: str, layer: int, default: Any = None) -> Any:
        """A value that is given either once for all layers or as a list. Required, unless there is a default."""
        value = self.require(key) if default is None else self.get(key, default)
        if not isinstance(value, list):
            return value
        if layer >= len(value):
            raise ModelError(f"{self.paths[0]}: {self.architecture}.{key} lacks layer {layer}; convert the model again")
        return value[layer]


def read_gguf(path: Path) -> GGUFFile:
    """Reads a model's header, and no weights. For a split model, `path` is the first part.

    A file of Ollama's reads like llama.cpp's file of the same model.
    Raises ModelError if a file is missing, damaged, or too short for its tensors.
    """
    metadata, tensors = _read_part(path)
    paths = _part_paths(path, metadata)
    for number, part in enumerate(paths[1:], start=1):
        if not part.exists():
            raise ModelError(f"{part} is missing; put all {len(paths)} parts of the model in one folder")
        part_metadata, part_tensors = _read_part(part)
        if part_metadata.get("split.no") != number:
            raise ModelError(f"{part} is not part {number + 1} of {path.name}; download it again")
        tensors |= part_tensors
    embedding = tensors.get("token_embd.weight")
    metadata = ollama.usual_metadata(metadata, tensors, embedding.rows if embedding else 0)
    tensors = ollama.usual_tensors(metadata.get("general.architecture", ""), tensors)
    return GGUFFile(paths, metadata, tensors)


def _part_paths(first: Path, metadata: dict[str, Any]) -> list[Path]:
    count = metadata.get("split.count", 0)
    if count <= 1:
        return [first]
    name = SPLIT_NAME.fullmatch(first.name)
    if name is None:
        raise ModelError(f"{first} is one of {count} parts; name them NAME-00001-of-{count:05}.gguf and so on")
    paths = [first.with_name(f"{name['stem']}-{part:05}-of-{count:05}.gguf") for part in range(1, count + 1)]
    if metadata.get("split.no") != 0:
        raise ModelError(f"{first} is not the first part of its model; give {paths[0].name}")
    return paths


def _read_part(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise ModelError(f"{path} is not a GGUF file; give a .gguf file, a model folder or owner/repo")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(path, data).read()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (struct.error, OverflowError):
        raise ModelError(f"{path} is truncated: it ends inside its header; download it again") from None
    except (KeyError, ValueError, TypeError, ZeroDivisionError, RecursionError):
        raise ModelError(f"{path} has a damaged GGUF header; download it again") from None


class _Header:
    """Reads one file's header from front to back."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = len(MAGIC)

    def read(self) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
        version, tensor_count, value_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise ModelError(f"{self._path} is not little-endian GGUF version 2 or 3; convert the model again")
        metadata = {}
        for _ in range(value_count):
            key = self._string()
            (value_type,) = self._unpack("I")
            metadata[key] = self._value(value_type)
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        padding = -self._position % metadata.get("general.alignment", 32)
        data_start = self._position + padding
        tensors = {}
        for name, shape, kind, offset in entries:
            tensors[name] = StoredTensor(name=name, path=self._path, offset=data_start + offset, type=kind, shape=shape)
        needed = max((tensor.offset + tensor.size for tensor in tensors.values()), default=0)
        if needed > len(self._data):
            raise ModelError(f"{self._path} is truncated: {len(self._data):,} of {needed:,} bytes; download it again")
        return metadata, tensors

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name = self._string()
        (dimensions,) = self._unpack("I")
        *shape, kind, offset = self._unpack(f"{dimensions}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise ModelError(
                f"{self._path}: tensor {name} has the unknown type {kind}; use a quantisation such as Q8_0 or Q4_K_M"
            )
        return name, tuple(reversed(shape)), GGMLQuantizationType(kind), offset

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._unpack(SCALAR_FORMATS[GGUFValueType(kind)])[0]
        item_kind, count = self._unpack("IQ")
        if item_kind in SCALAR_FORMATS:
            return list(self._unpack(f"{count}{SCALAR_FORMATS[GGUFValueType(item_kind)]}"))
        if item_kind == GGUFValueType.STRING:
            return self._strings(count)
        return [self._value(item_kind) for _ in range(count)]

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so this loop calls no other method of the header."""
        data = self._data
        size = len(data)
        end = self._position
        strings = []
        for _ in range(count):
            (length,) = STRING_LENGTH.unpack_from(data, end)
            start = end + STRING_LENGTH.size
            end = start + length
            if end > size:
                raise struct.error
            strings.append(data[start:end].decode(errors="replace"))
        self._position = end
        return strings

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._position)
        self._position += struct.calcsize("<" + layout)
        return values
