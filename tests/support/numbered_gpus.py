"""Several stand-ins for GPUs that reject each other's tensors, and the host's, as real ones do."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.support.gpus import InterpretedGpu

DEVICE = torch.Tensor.device.__get__
HOST = torch.device("cpu")
COPIES = {torch.Tensor.to, torch.Tensor.cpu, torch.Tensor.copy_, torch.zeros_like}
"""These may take a tensor of one device, and give one of another."""
READS = {torch.Tensor.numpy}


def tensors_in(*trees):
    return [each for each in tree_leaves(trees) if isinstance(each, torch.Tensor)]


def device_of(tensor):
    with torch._C.DisableTorchFunction():
        return HOST if tensor.is_mkldnn else getattr(tensor.untyped_storage(), "held_by", HOST)


class SeparateDevices(TorchFunctionMode):
    """In it, "cpu:0", "cpu:1" and so on are devices of their own. A tensor's memory remembers which one holds it."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if function == DEVICE:
            return device_of(arguments[0])
        inputs = tensors_in(arguments, keywords)
        if function is torch.Tensor.__getitem__:  # torch copies indices up by itself.
            inputs = [each for each in inputs if each is arguments[0] or device_of(each) != HOST]
        devices = {device_of(each) for each in inputs if each.dim() or device_of(each) != HOST}
        assert len(devices) <= 1 or function in COPIES, f"{function} got tensors of {devices}"
        assert devices <= {HOST} or function not in READS, f"{function} got a tensor of {devices}"

        result = function(*arguments, **keywords)
        if function is torch.Tensor.copy_:
            return result
        named = [each for each in (*arguments, keywords.get("device")) if isinstance(each, torch.device | str)]
        named = [torch.device(each) for each in named if str(each).startswith("cpu")]
        target = HOST if function is torch.Tensor.cpu else next(iter([*named, *devices]), HOST)
        if function in COPIES and target != device_of(arguments[0]):
            result = result.clone()
        for tensor in tensors_in(result) if target != HOST else ():
            tensor.untyped_storage().held_by = target
        return result


class NumberedGpu(InterpretedGpu):
    """Use it within `SeparateDevices`."""

    def __init__(self, index, free=80 << 30):
        super().__init__(free, device=f"cpu:{index}")
        self.name = f"stand-in {index}"

    def launch(self, kernel, grid, *arguments, **constants):
        assert {device_of(each) for each in tensors_in(arguments)} == {self.device}, kernel
        with torch._C.DisableTorchFunction():
            super().launch(kernel, grid, *arguments, **constants)

    def aside(self):
        """A checkpoint's thread is in no mode by itself."""
        return nullcontext() if torch._C._len_torch_function_stack() else SeparateDevices()

    def capture(self, run):
        replay = super().capture(run)
        results = []

        def replay_here():
            with torch._C.DisableTorchFunction() if results else nullcontext():  # The first one has been checked.
                results[:] = replay()
            assert {device_of(each) for each in results} == {self.device}
            return list(results)

        return replay_here
