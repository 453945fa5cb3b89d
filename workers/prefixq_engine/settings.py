"""How an engine is to run. Imports no torch."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepLimits:
    """The most that one step runs."""

    prefill_tokens: int = 512
    sequences: int = 128


@dataclass(frozen=True)
class EngineSettings:
    cache_memory: int | None = None
    """Bytes for all layer state. By default, a quarter of the memory that the weights leave, or what a GPU has free."""
    threads: int | None = None
    """By default, the physical cores, within a container's quota."""
    reuse: bool = True
    limits: StepLimits = field(default_factory=StepLimits)
    """A GPU takes larger steps than the default."""
    dtype: str = "auto"
    """Or "float32", for all arithmetic and state."""
    device: str = "auto"
    """Or "cpu" or "cuda"."""
    expand_weights: bool | None = None
    """To bfloat16, on a GPU. By default, where there is room and it is faster."""
