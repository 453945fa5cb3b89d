"""Makes an operation on the meta device cost about what launching it on a GPU does.

torch works out the shapes of meta tensors in Python, which takes up to 450 µs. A launch takes 5 to 10.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

OPERATIONS = """
    abs add.Tensor argmax bitwise_not clamp_ constant_pad_nd div.Tensor div_.Tensor eq.Tensor exp_ index.Tensor
    index_copy_ index_fill.int_Scalar index_fill_.int_Scalar index_select masked_fill_.Scalar max.dim mm mul.Tensor
    ne.Scalar sub_.Tensor sum.dim_IntList
""".split()
"""Those that a step issues outside its graph."""


@contextmanager
def quick_meta_operations() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in OPERATIONS:
            library.impl(name, _remembering(name), "Meta", with_keyset=True, allow_override=True)
        yield


def _remembering(name: str) -> Callable[..., Any]:
    """Such a tensor holds no numbers, so the same shapes can have the same result again."""
    slow = torch.library.get_kernel(f"aten::{name}", "Meta")
    in_place = name.partition(".")[0].endswith("_")
    results: dict[Hashable, Any] = {}

    def operation(keys: Any, *arguments: Any, **options: Any) -> Any:
        if in_place or (name.endswith(".Tensor") and isinstance(arguments[1], int | float)):
            return arguments[0]
        key = _form((*arguments, *options.values()))
        if key not in results:
            results[key] = slow.call_boxed(keys, *arguments, **options)
        return results[key]

    return operation


def _form(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.shape, argument.dtype
    return tuple(map(_form, argument)) if isinstance(argument, list | tuple) else argument
