"""Names the arithmetic that decides an answer's bits, besides the model and the request."""

from dataclasses import dataclass

CPU_KERNELS_VERSION = 3
"""Raise it whenever the CPU backend gives other bits for the same input."""
CPU_INSTRUCTION_SETS = (
    *("avx512_vnni", "avx_vnni", "avx512", "avx2", "portable_x86_64"),
    *("neon_dotprod", "portable_aarch64"),
)


@dataclass(frozen=True)
class Numerics:
    """Responses and the keys of checkpoints hold it, so a released one never changes its name."""

    version: int
    precision: str
    """The type of keys and values: float16 on the CPU's kernels, bfloat16 on a GPU, or float32."""
    instructions: str = ""
    """The instruction set of the CPU's kernels."""
    codebooks: bool = False
    """Whether those kernels multiply by IQ1, IQ2 or IQ3 weights. Without this, such weights were rounded to Q8_0."""

    @property
    def repeatable(self) -> bool:
        """Whether a greedy or seeded answer depends on its request alone."""
        return bool(self.instructions)

    @property
    def variant(self) -> str:
        """All but the version."""
        parts = (self.precision, self.instructions, "iq" if self.codebooks else "")
        return "-".join(filter(None, parts))

    def name(self, *, inexact: bool = False) -> str:
        """An answer is `inexact` if it descends from a checkpoint of other numerics."""
        return f"v{self.version}-{self.variant}{'-inexact' if inexact else ''}"


FLOAT32 = Numerics(1, "float32")
BFLOAT16 = Numerics(1, "bfloat16")
KNOWN = (
    FLOAT32,
    BFLOAT16,
    Numerics(1, "float16"),
    *(
        Numerics(version, "float16", instructions, codebooks)
        for version in range(2, CPU_KERNELS_VERSION + 1)
        for instructions in CPU_INSTRUCTION_SETS
        for codebooks in (False, True)
    ),
)
"""Those under which a store may hold checkpoints."""
