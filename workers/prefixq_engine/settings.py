"""How an engine is to run. Imports no torch."""

import re
from dataclasses import dataclass, field

NUMBERED_GPUS = re.compile(r"cuda:[0-9]{1,3}(,(cuda:)?[0-9]{1,3})*")


@dataclass(frozen=True)
class StepLimits:
    """The most that one step runs."""

    prefill_tokens: int = 512
    sequences: int = 128
    admissions: int | None = None
    """The sequences that start in it. By default, as many as there is room for."""


class DefaultLimits(StepLimits):
    """Stands for limits that nobody has set, and so leaves them to the backend. It equals no `StepLimits`."""


@dataclass(frozen=True)
class EngineSettings:
    cache_memory: int | None = None
    """Bytes for all layer state. By default, a quarter of the memory that the weights leave, or what a GPU has free."""
    threads: int | None = None
    """By default, the physical cores, within a container's quota."""
    reuse: bool = True
    limits: StepLimits = field(default_factory=DefaultLimits)
    """By default, steps are larger on a GPU, and on a CPU for a model with many experts."""
    dtype: str = "auto"
    """Or "float32", for all arithmetic and state."""
    device: str = "auto"
    """Or "cpu", "cuda", or GPUs by number: "cuda:0,1,2" splits the model over three."""
    expand_weights: bool | None = None
    """To bfloat16, on a GPU. By default, where there is room and it is faster."""


def device_names(device: str) -> list[str]:
    """Each device of a setting, as torch names it, or "auto". Raises ValueError if the setting is none."""
    device = ",".join(part.strip() for part in device.lower().split(","))
    if device in ("auto", "cpu", "cuda"):
        return [device]
    if not NUMBERED_GPUS.fullmatch(device):
        raise ValueError(f"{device!r} is no device; use auto, cpu, cuda, or GPUs by number, as in cuda:0,1,2")
    names = [f"cuda:{int(number)}" for number in re.findall("[0-9]+", device)]
    if len(set(names)) < len(names):
        raise ValueError(f"{device!r} names a GPU twice; name each once")
    return names
