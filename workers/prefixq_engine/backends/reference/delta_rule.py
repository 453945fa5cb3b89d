"""The gated delta rule. For each head and token, with a state S of [key size, value size]:

    S = exp(decay) S;   S += k (strength (v - k S));   output = q S

Queries, keys and values are [rows, heads, size]; `decay` and `strength` are [rows, heads]. Each function takes the
rows of one sequence from the state `source`, leaves the state after them in `target`, which may be `source`, and
returns the outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixq_engine.backends.operations import DeltaInputs

CHUNK = 64
LEAST_DECAY = -40.0
"""A log-decay below this counts as this. The difference is lost in rounding, and denormal numbers are very slow."""


def plain_delta_rule(inputs: DeltaInputs, source: Tensor, target: Tensor) -> Tensor:
    state = source
    outputs = []
    for q, k, v, g, beta in zip(*inputs, strict=True):
        state = state * g.exp()[:, None, None]
        update = beta[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
        state = state + k[:, :, None] * update[:, None, :]
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    target.copy_(state)
    return torch.stack(outputs)


def chunked_delta_rule(inputs: DeltaInputs, source: Tensor, target: Tensor) -> Tensor:
    """Inside a chunk, each token's update depends on those before it. That is a triangular system which doesn't
    involve the state, so it is solved for all chunks at once, and the state then takes a chunk at a time."""
    queries, keys, values, decay, strength = inputs
    rows = len(queries)
    chunks = -(-rows // CHUNK)
    size = -(-rows // chunks)

    def chunked(tensor: Tensor) -> Tensor:
        """[chunks, heads, size, ...]. A row of zeros leaves the state as it is."""
        padded = F.pad(tensor, (0, 0, 0, 0, 0, chunks * size - rows)) if chunks * size > rows else tensor
        return torch.unflatten(padded, 0, (chunks, size)).transpose(1, 2).contiguous()

    q, k, v, beta = chunked(queries), chunked(keys), chunked(values), chunked(strength[..., None])
    total = chunked(decay[..., None]).clamp(min=LEAST_DECAY).cumsum(2)
    between = (total - total.mT).clamp_(LEAST_DECAY, 0).exp_().tril_()  # From the column's token to the row's.
    since_start = total.clamp(min=LEAST_DECAY).exp_()

    mixing = torch.linalg.solve_triangular(
        (k @ k.mT).mul_(between).mul_(beta), torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    scores = (q @ k.mT).mul_(between)
    reading = k * since_start
    decayed = q * since_start
    writing = (k * between[:, :, -1, :, None]).mT

    outputs = torch.empty_like(v)
    for chunk in range(chunks):
        updates = torch.bmm(mixing[chunk], torch.baddbmm(v[chunk], reading[chunk], source, alpha=-1))
        torch.bmm(decayed[chunk], source, out=outputs[chunk]).baddbmm_(scores[chunk], updates)
        source = torch.mul(source, since_start[chunk, :, -1:], out=target).baddbmm_(writing[chunk], updates)
    return outputs.transpose(1, 2).flatten(0, 1)[:rows]


class SingleRows:
    """The rule for rows that each belong to another sequence. All that needs no state is done for them together."""

    def __init__(self, inputs: DeltaInputs) -> None:
        queries, keys, values, decay, strength = inputs
        self._queries = queries[:, :, None]  # [rows, heads, 1, key size]
        self._keys = keys[..., None]  # [rows, heads, key size, 1]
        self._kept = decay.clamp(min=LEAST_DECAY).exp_()[..., None, None]
        self._scaled_keys = (keys * strength[..., None])[:, :, None]
        self._scaled_values = (values * strength[..., None])[:, :, None]

    def __call__(self, row: int, source: Tensor, target: Tensor) -> Tensor:
        """The four passes follow each other, so that only the first has to fetch the state from memory."""
        torch.mul(source, self._kept[row], out=target)
        update = torch.baddbmm(self._scaled_values[row], self._scaled_keys[row], target, alpha=-1)
        target.addcmul_(self._keys[row], update)
        return torch.bmm(self._queries[row], target).transpose(0, 1)
