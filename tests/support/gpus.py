"""Stand-ins for a GPU, behind the few calls that `Gpu` makes to CUDA."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from prefixq_engine.backends.cuda.gpu import Gpu

ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 0.01}


def _patching_once():
    """The interpreter patches its whole language anew at each call of a function, which takes most of its time."""
    patch, done = interpreter._patch_lang, {}

    def once(function):
        if function.__module__ not in done:
            done[function.__module__] = patch(function)
        return done[function.__module__]

    return mock.patch.object(interpreter, "_patch_lang", once)


# Its check for overflows takes a third of the time, and reports nothing outside debug mode.
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)


class InterpretedGpu(Gpu):
    """Triton's interpreter runs its kernels on the CPU. Like a graph, what it captures keeps the tensors and numbers
    that each call got then, and none of the Python around them runs again."""

    def __init__(self, free=80 << 30, device="cpu", capability=(8, 6)):
        self.name, self.device, self.processors, self.capability = "a stand-in", torch.device(device), 4, capability
        self.total_bytes, self.replays, self.launched, self._recording = free, 0, set(), None

    def launch(self, kernel, grid, *arguments, **constants):
        self.launched.add(kernel.__name__)
        if self._recording is not None:
            self._recording.append((self.launch, (kernel, grid, *arguments), constants, None))
        with _disable_current_modes(), torch.device("cpu"), np.errstate(all="ignore"), _patching_once():
            super().launch(kernel, grid, *arguments, **constants)

    def free_bytes(self):
        return self.total_bytes

    def _current(self):
        return nullcontext()

    def pinned(self, *shape, dtype):
        return torch.empty(shape, dtype=dtype, device="cpu")

    def mark(self):
        return lambda: None

    def forget_graphs(self):
        pass

    def aside(self):
        return nullcontext()

    def seconds(self, run, times=5):
        return 1.0

    def working_bytes(self, run):
        return 0

    def capture(self, run):
        """Records at the first replay, since most of an engine's graphs are never used."""
        calls, results = [], []

        class Recorder(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
                result = function(*arguments, **keywords or {})
                calls.append((function, arguments, keywords or {}, result))
                return result

        def record():
            self._recording = calls
            try:
                with Recorder():
                    results.append(run())
            finally:
                self._recording = None

        def repeat():
            for function, arguments, keywords, then in calls:
                for old, new in zip(tree_leaves(then), tree_leaves(function(*arguments, **keywords)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        def replay():
            self.replays += 1
            (repeat if results else record)()
            return results[0]

        return replay


class EmptyGpu(InterpretedGpu):
    """Its tensors hold no numbers, so whatever would wait for a GPU's raises. It runs no kernel."""

    def __init__(self, capability=(9, 0)):
        super().__init__(device="meta", capability=capability)

    def launch(self, kernel, grid, *arguments, **constants):
        assert all(each.device == self.device for each in arguments if isinstance(each, torch.Tensor))


class OnlyOn(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = torch.device(device)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        tensors = [each for each in tree_leaves((arguments, keywords, result)) if isinstance(each, torch.Tensor)]
        assert {each.device for each in tensors} <= {self._device}, function
        return result
