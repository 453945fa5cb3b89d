"""Causal convolutions over the last few tokens."""

from torch import Tensor

from prefixq_engine.backends.step import Step
from prefixq_engine.errors import ModelError
from prefixq_engine.layers.weights import Weights
from prefixq_engine.state.kinds import Recurrent


class ShortConvolution:
    """LFM2's mixer: a convolution of each channel, with a gate before it and a gate after it."""

    def __init__(self, weights: Weights, layer: int) -> None:
        name = f"blk.{layer}.shortconv"
        width = weights.width
        self._layer = layer
        self.kind = Recurrent(channels=width, taps=read_tap_count(weights, "shortconv.l_cache"))
        self._projection = weights.linear(f"{name}.in_proj", 3 * width, width)
        self._taps = read_taps(weights, f"{name}.conv.weight", self.kind)
        self.output = weights.linear(f"{name}.out_proj", width, width)

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """Advances the state by the rows, and returns [rows, width]. The caller applies `output`."""
        input_gates, output_gates, values = self._projection(x).chunk(3, 1)
        return step.convolve(self._layer, input_gates * values, self._taps).mul_(output_gates)


def read_tap_count(weights: Weights, key: str) -> int:
    """Raises ModelError for a convolution that would see no earlier token."""
    file = weights.file
    taps: int = file.require(key)
    if taps < 2:
        raise ModelError(f"{file.paths[0]} has a {file.architecture}.{key} of {taps}; convert the model again")
    return taps


def read_taps(weights: Weights, name: str, kind: Recurrent) -> Tensor:
    """A convolution's weights as `Step.convolve` takes them: [taps, channels], on the device."""
    return weights.backend.place(weights.tensor(name, kind.channels, kind.taps).T.contiguous())
