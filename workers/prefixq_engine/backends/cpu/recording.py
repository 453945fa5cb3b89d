"""Records the kernel calls and the torch operations of a computation, so that they can be made again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from prefixq_engine.backends.cpu.library import Library, check_memory

ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty)


class Recording:
    """A replay makes the same calls on the same memory, so its inputs must be changed in place.

    As with a CUDA graph, the Python between the calls does not run again. It may depend on shapes, but not on values.
    """

    def __init__(self) -> None:
        self._calls: list[Callable[[], int | None]] = []
        """Each returns a kernel's status, or None."""
        self._tensors: list[Tensor] = []
        """Kernels get bare pointers, so this keeps their memory alive."""

    @contextmanager
    def record(self, library: Library) -> Iterator[None]:
        """What this thread computes meanwhile runs as usual, and is recorded."""
        with library.observed(self._add_kernel), _TorchObserver(self._add_operation):
            yield

    def replay(self) -> None:
        """Raises MemoryError if a kernel cannot allocate."""
        for call in self._calls:
            status = call()
            if status:
                check_memory(status)

    def _add_kernel(self, call: Callable[[], int | None]) -> None:
        self._calls.append(call)

    def _add_operation(self, operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if isinstance(result, bool | int | float):
            raise RuntimeError(f"{operation} reads a tensor's value in Python, which a replay would not do again")
        outputs = _tensors_in(result)
        self._tensors += outputs
        call = partial(operation, *args, **kwargs)
        if operation._schema.is_mutable:
            self._calls.append(partial(_run_in_place, call))
        elif operation.overloadpacket not in ALLOCATIONS and not _are_views(outputs, _tensors_in(args)):
            self._calls.append(partial(_run_into, outputs, call))


class _TorchObserver(TorchDispatchMode):
    """Runs each of torch's operations, and reports it with its arguments and its result."""

    def __init__(self, report: Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._report = report

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch would import its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self._report(func, args, kwargs, result)
        return result


def _tensors_in(value: Any) -> list[Tensor]:
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, Tensor)]


def _are_views(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return all(tensor.untyped_storage().data_ptr() in addresses for tensor in outputs)


def _run_in_place(call: Callable[[], Any]) -> None:
    call()


def _run_into(outputs: list[Tensor], call: Callable[[], Any]) -> None:
    for output, fresh in zip(outputs, _tensors_in(call()), strict=True):
        output.copy_(fresh)
