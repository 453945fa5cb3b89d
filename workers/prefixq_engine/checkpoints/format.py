"""A part's bytes: a safetensors file whose metadata holds the format's version, the part's identity and a checksum.

The container is written here, since the library would copy each tensor twice on the way out and once on the way in.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixq_engine.checkpoints.keys import FORMAT_VERSION
from prefixq_engine.checkpoints.store import Content, Part

Arrays = dict[str, NDArray[Any]]
Shapes = Mapping[str, tuple[int, ...]]
Dtypes = Mapping[str, np.dtype[Any]]
"""A tensor that is not named is float32."""

FLOAT32 = np.dtype("<f4")
DTYPES: dict[str, np.dtype[Any]] = {"float32": FLOAT32, "float16": np.dtype("<f2"), "bfloat16": np.dtype("<u2")}
"""By precision. NumPy has no bfloat16, so that travels as its bits."""
DTYPE_NAMES = {DTYPES["float32"]: "F32", DTYPES["float16"]: "F16", DTYPES["bfloat16"]: "BF16"}

CHECKSUMS: dict[str, Callable[..., Any]] = {"blake2b_128": partial(hashlib.blake2b, digest_size=16)}
with suppress(ImportError):  # It is far faster, but a host with only the engine's libraries lacks it.
    from xxhash import xxh3_128

    CHECKSUMS = {"xxh3_128": xxh3_128} | CHECKSUMS
WRITTEN_WITH = next(iter(CHECKSUMS))


class Damaged(Exception):
    """The bytes are not the part that was asked for."""


def encode(part: Part, arrays: Arrays) -> Content:
    data = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays.values()]
    checksum = CHECKSUMS[WRITTEN_WITH]()
    for each in data:
        checksum.update(each)
    table = _table({name: a.shape for name, a in arrays.items()}, {name: a.dtype for name, a in arrays.items()})
    return [_header(part, table, checksum.hexdigest()), *data]


def encoded_size(part: Part, shapes: Shapes, dtypes: Dtypes) -> int:
    table = _table(shapes, dtypes)
    data: int = max((entry["data_offsets"][1] for entry in table.values()), default=0)
    return len(_header(part, table, CHECKSUMS[WRITTEN_WITH]().hexdigest())) + data


def decode(content: bytes, part: Part, shapes: Shapes, dtypes: Dtypes) -> Arrays:
    """Returns the tensors, as views of `content`. Raises Damaged unless they are this part's, in these shapes."""
    table, data = verify(content, part)
    if table != _table(shapes, dtypes):
        raise Damaged("its tensors are not those of this model")
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], dtypes.get(name, FLOAT32)).reshape(entry["shape"])
        for name, entry in table.items()
    }


def verify(content: bytes, part: Part) -> tuple[dict[str, Any], memoryview]:
    """Checks all that needs no model, and returns the table of tensors and their data. Raises Damaged."""
    length = int.from_bytes(content[:8], "little")
    try:
        table = json.loads(content[8 : 8 + length])
        metadata = table.pop("__metadata__")
        name = next((name for name in CHECKSUMS if name in metadata), WRITTEN_WITH)
        version, checksum = metadata["version"], metadata[name]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Damaged("it has no readable header") from None
    if version != str(FORMAT_VERSION):
        raise Damaged("it is of a format version that this prefixq doesn't know")
    if metadata != _metadata(part, name, checksum):
        raise Damaged("it holds another prefix")
    data = memoryview(content)[8 + length :]
    if CHECKSUMS[name](data).hexdigest() != checksum:
        raise Damaged("its checksum is wrong")
    return table, data


def _header(part: Part, table: dict[str, Any], checksum: str) -> bytes:
    text = json.dumps({"__metadata__": _metadata(part, WRITTEN_WITH, checksum)} | table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _metadata(part: Part, algorithm: str, checksum: str) -> dict[str, str]:
    fields = {"format": "prefixq", "version": FORMAT_VERSION, "key": part.key, "start": part.start, "stop": part.stop}
    return {name: str(value) for name, value in fields.items()} | {algorithm: checksum}


def _table(shapes: Shapes, dtypes: Dtypes) -> dict[str, Any]:
    """The safetensors header's entry for each tensor."""
    table = {}
    offset = 0
    for name, shape in shapes.items():
        dtype = dtypes.get(name, FLOAT32)
        size = dtype.itemsize * math.prod(shape)
        table[name] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [offset, offset + size]}
        offset += size
    return table
