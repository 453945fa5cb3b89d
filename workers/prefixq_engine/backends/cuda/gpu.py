"""All that the engine asks of CUDA itself. The rest of the GPU path also runs under Triton's interpreter."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

LEAST_CAPABILITY = (8, 0)
"""The first compute capability with bfloat16."""

ResultT = TypeVar("ResultT")


class Gpu:
    def __init__(self, index: int | None = None) -> None:
        """By default it is torch's current one. No method relies on which that is, so a process may have several."""
        self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name if index is None else f"{properties.name} at cuda:{index}"
        self.processors: int = properties.multi_processor_count
        self.total_bytes: int = properties.total_memory
        self.capability: tuple[int, int] = (properties.major, properties.minor)
        self._copies = torch.cuda.Stream(self.device, priority=-1)  # So never one of the streams that capture.
        self.forget_graphs()
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **constants: object) -> None:
        if all(grid):
            with self._current():
                kernel[grid](*arguments, **constants)

    def free_bytes(self) -> int:
        with self._current():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info()[0]

    def pinned(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """torch hands this memory out again only when the copies that use it have ended."""
        with self._current():  # Otherwise CUDA would take some memory of the first GPU, which may be another worker's.
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def download(self, tensor: Tensor) -> Tensor:
        """Starts copying a tensor to the host. The copy may be read after waiting for a later `mark`."""
        return self.pinned(*tensor.shape, dtype=tensor.dtype).copy_(tensor, non_blocking=True)

    def mark(self) -> Callable[[], None]:
        """Gives a way for any thread to wait for the steps that have been started so far."""
        event = torch.cuda.Event(blocking=True)
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work on a stream of its own, beside the steps. It has ended on leaving."""
        try:
            with self._current(), torch.cuda.stream(self._copies):
                yield
        finally:
            self._copies.synchronize()

    def forget_graphs(self) -> None:
        """When a graph is freed, so is cuBLAS's workspace for its stream. So later ones get another stream."""
        self._captures = torch.cuda.Stream(self.device)
        self._graph_memory = torch.cuda.graph_pool_handle()

    def capture(self, run: Callable[[], ResultT]) -> Callable[[], ResultT]:
        """Graphs share their memory, so a result lasts only until the next replay of any."""
        graph = torch.cuda.CUDAGraph()
        self._captures.wait_stream(torch.cuda.current_stream(self.device))
        with self._current(), torch.cuda.stream(self._captures):  # torch would stay on it if the capture failed.
            run()  # Compiles, and gives cuBLAS its workspace.
            gc.disable()  # Freeing another graph would spoil the capture.
            try:
                # Checkpoint threads may call CUDA meanwhile.
                with torch.cuda.graph(graph, self._graph_memory, self._captures, capture_error_mode="thread_local"):
                    result = run()
            except Exception:
                self._abandon_capture()
                raise
            finally:
                gc.enable()
        torch.cuda.current_stream(self.device).wait_stream(self._captures)

        def replay() -> ResultT:
            graph.replay()
            return result

        return replay

    def _abandon_capture(self) -> None:
        """If ending a capture fails, torch 2.11's allocator goes on capturing, and then never frees memory again."""
        with suppress(RuntimeError):  # It has stopped already.
            torch.cuda.memory._cuda_endAllocateToPool(self.device.index, self._graph_memory)  # type: ignore[attr-defined]
        self.forget_graphs()

    def seconds(self, run: Callable[[], object], times: int = 5) -> float:
        """The mean time of `run` on the GPU, after one call to warm up."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()
        start.record(torch.cuda.current_stream(self.device))
        for _ in range(times):
            run()
        stop.record(torch.cuda.current_stream(self.device))
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1000 / times

    def working_bytes(self, run: Callable[[], object]) -> int:
        """The most memory that `run` needs at once."""
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        run()
        return torch.cuda.max_memory_allocated(self.device) - before

    def _current(self) -> AbstractContextManager[object]:
        """Triton, and some of torch, work on the thread's current GPU."""
        return torch.cuda.device(self.device.index)
