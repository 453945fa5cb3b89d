"""Which experts each row takes, and which rows each expert gets. The host learns neither."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from prefixq_engine.backends.cuda.gating import sigmoid
from prefixq_engine.backends.cuda.gpu import Gpu
from prefixq_engine.backends.cuda.tiles import cover, padded
from prefixq_engine.backends.operations import SigmoidScores

SCORES_TOGETHER = 512
"""Of one program. They are few, since it takes a turn over all of them for each chosen expert."""
EXPERTS_TOGETHER = 4
PAIRS_TOGETHER = 1024
"""A program lists the pairs of so many experts, and looks at so many pairs at a time."""


@dataclass(frozen=True)
class Routes:
    """Pairs of a row and one of its experts, sorted by expert and cut into tiles of `height`."""

    height: int
    pairs: Tensor
    """Each is its place in [rows, used]."""
    tiles: Tensor
    """[tiles, 3]: the expert, the tile's start in `pairs`, and the expert's stop. Spare tiles start at or after it."""


def route(
    gpu: Gpu, used: int, scales: Tensor | None, scores: Tensor, rule: SigmoidScores | None = None
) -> tuple[Tensor, Tensor]:
    """A `Routing`. Whatever the scores are, the experts exist. A row with a NaN gets NaN as its shares."""
    rows, count = scores.shape
    experts = scores.new_empty(rows, used, dtype=torch.int64)
    shares = scores.new_empty(rows, used, dtype=torch.float32)
    height = max(1, SCORES_TOGETHER // padded(count))
    gpu.launch(
        _route,
        (cover(rows, height),),
        *(scores.contiguous(), rows, scales, experts, shares),
        *((rule.biases, rule.epsilon) if rule else (None, None)),
        COUNT=count,
        PADDED=padded(count),
        USED=used,
        PLACES=padded(used, 1),
        HEIGHT=height,
        num_warps=1,
    )
    return experts, shares


def group(gpu: Gpu, chosen: Tensor, experts: int, height: int) -> Routes:
    """`chosen` is [rows, used]: each row's experts. There are as many tiles as any choice could need."""
    count = chosen.numel()
    pairs = chosen.new_empty(count)
    tiles = chosen.new_empty(min(count, count // height + experts), 3)
    gpu.launch(
        _group,
        (cover(experts, EXPERTS_TOGETHER),),
        *(chosen.contiguous(), count, experts, height, pairs, tiles),
        EXPERTS=EXPERTS_TOGETHER,
        PAIRS=PAIRS_TOGETHER,
    )
    return Routes(height, pairs, tiles)


@triton.jit(do_not_specialize=["rows"])
def _route(
    scores: tl.tensor, rows: tl.tensor, scales: tl.tensor, experts: tl.tensor, shares: tl.tensor,
    biases: tl.tensor, epsilon: tl.tensor,
    COUNT: tl.constexpr, PADDED: tl.constexpr, USED: tl.constexpr, PLACES: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    """PADDED and PLACES are COUNT and USED, padded to powers of two. `biases` and `epsilon` are a `SigmoidScores`."""
    row = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)).to(tl.int64)[:, None]
    expert = tl.arange(0, PADDED)[None, :]
    place = tl.arange(0, PLACES)[None, :]
    left = tl.load(scores + row * COUNT + expert, (row < rows) & (expert < COUNT), 0.0).to(tl.float32)
    if biases is not None:
        left = sigmoid(left) + tl.load(biases + expert, expert < COUNT, 0.0)
    left = tl.where(left != left, float("inf"), tl.maximum(left, -3e38))
    left = tl.where(expert < COUNT, left, -float("inf"))  # That now marks only what cannot be chosen.

    chosen = tl.zeros((HEIGHT, PLACES), tl.int32)
    best = tl.full((HEIGHT, PLACES), -float("inf"), tl.float32)
    for turn in range(USED):
        highest = tl.max(left, 1)[:, None]
        winner = tl.min(tl.where(left == highest, expert, COUNT - 1), 1)[:, None]
        chosen = tl.where(place == turn, winner, chosen)
        best = tl.where(place == turn, highest, best)
        left = tl.where(expert == winner, -float("inf"), left)

    mask = (row < rows) & (place < USED)
    if biases is not None:
        own = tl.load(scores + row * COUNT + chosen, mask, 0.0).to(tl.float32)
        share = tl.where(mask, sigmoid(own), 0.0)
        if epsilon is not None:
            share /= tl.sum(share, 1)[:, None] + epsilon
    else:
        share = tl.exp(best - tl.max(best, 1)[:, None])
        share /= tl.sum(share, 1)[:, None]
    if scales is not None:
        share *= tl.load(scales + chosen)
    tl.store(experts + row * USED + place, chosen, mask)
    tl.store(shares + row * USED + place, share, mask)


@triton.jit(do_not_specialize=["count", "experts", "height"])
def _group(
    chosen: tl.tensor, count: tl.tensor, experts: tl.tensor, height: tl.tensor, pairs: tl.tensor, tiles: tl.tensor,
    EXPERTS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """A counting sort in which no program waits for another: each counts the pairs of all earlier experts itself."""
    expert = (tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS))[:, None]
    earlier = tl.zeros((EXPERTS, PAIRS), tl.int32)
    for first in range(0, count, PAIRS):
        pair = (first + tl.arange(0, PAIRS))[None, :]
        earlier += (tl.load(chosen + pair, pair < count, experts).to(tl.int32) < expert).to(tl.int32)
    start = tl.sum(earlier, 1)[:, None]

    stop = start
    for first in range(0, count, PAIRS):
        pair = (first + tl.arange(0, PAIRS))[None, :]
        is_own = tl.load(chosen + pair, pair < count, -1).to(tl.int32) == expert  # [EXPERTS, PAIRS]
        tl.store(pairs + stop + tl.cumsum(is_own.to(tl.int32), 1) - 1, pair, is_own)
        stop += tl.sum(is_own.to(tl.int32), 1)[:, None]

    first_tile = _tiles_before(expert, start, height)
    tile_count = tl.where(expert < experts, _tiles_before(expert + 1, stop, height) - first_tile, 0)
    for first in range(0, tl.max(tile_count), 32):
        tile = (first + tl.arange(0, 32))[None, :]
        line = tiles + 3 * (first_tile + tile)
        tl.store(line, expert, tile < tile_count)
        tl.store(line + 1, start + tile * height, tile < tile_count)
        tl.store(line + 2, stop, tile < tile_count)


@triton.jit
def _tiles_before(expert: tl.tensor, start: tl.tensor, height: tl.tensor) -> tl.tensor:
    """The most that the earlier experts' `start` pairs could need. From one expert to the next, it grows enough."""
    return tl.minimum(start, start // height + expert)
