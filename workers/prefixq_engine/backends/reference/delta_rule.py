"""The gated delta rule. For each head and token, with a state S of [key size, value size]:

    S = exp(decay) S;   S += k (strength (v - k S));   output = q S

Queries, keys and values are [rows, heads, size]; `decay` and `strength` are [rows, heads]. Each function takes the
rows of one sequence from the state `source`, leaves the state after them in `target`, which may be `source`, and
returns the outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = 64
FAINTEST = -40.0
"""A log-decay below this counts as this. The difference is lost in rounding, and denormal numbers are very slow."""


def plain_delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor, source: Tensor, target: Tensor
) -> Tensor:
    state, outputs = source, []
    for q, k, v, g, beta in zip(queries, keys, values, decay, strength, strict=True):
        state = state * g.exp()[:, None, None]
        update = beta[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
        state = state + k[:, :, None] * update[:, None, :]
        outputs.append(torch.einsum("hk,hkv->hv", q, state))
    target.copy_(state)
    return torch.stack(outputs)


def chunked_delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor, source: Tensor, target: Tensor
) -> Tensor:
    """Inside a chunk, each token's update depends on those before it. That is a triangular system which doesn't
    involve the state, so it is solved for all chunks at once, and the state then takes a chunk at a time."""
    rows = len(queries)
    chunks = -(-rows // CHUNK)
    size = -(-rows // chunks)

    def chunked(tensor: Tensor) -> Tensor:
        """[chunks, heads, size, ...]. A row of zeros leaves the state as it is."""
        padded = F.pad(tensor, (0, 0, 0, 0, 0, chunks * size - rows)) if chunks * size > rows else tensor
        return torch.unflatten(padded, 0, (chunks, size)).transpose(1, 2).contiguous()

    q, k, v, beta = chunked(queries), chunked(keys), chunked(values), chunked(strength[..., None])
    total = chunked(decay[..., None]).clamp(min=FAINTEST).cumsum(2)
    between = (total - total.mT).clamp_(FAINTEST, 0).exp_().tril_()  # From the column's token to the row's.
    since_start = total.clamp(min=FAINTEST).exp_()

    mixing = torch.linalg.solve_triangular(
        (k @ k.mT).mul_(between).mul_(beta), torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    scores = (q @ k.mT).mul_(between)
    reading, decayed = k * since_start, q * since_start
    writing = (k * between[:, :, -1, :, None]).mT

    outputs = torch.empty_like(v)
    for chunk in range(chunks):
        updates = torch.bmm(mixing[chunk], torch.baddbmm(v[chunk], reading[chunk], source, alpha=-1))
        torch.bmm(decayed[chunk], source, out=outputs[chunk]).baddbmm_(scores[chunk], updates)
        source = torch.mul(source, since_start[chunk, :, -1:], out=target).baddbmm_(writing[chunk], updates)
    return outputs.transpose(1, 2).flatten(0, 1)[:rows]


class SingleRows:
    """The rule for rows that each belong to another sequence. All that needs no state is done for them together."""

    def __init__(self, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor) -> None:
        self._queries, self._keys = queries[:, :, None], keys[..., None]
        self._kept = decay.clamp(min=FAINTEST).exp_()[..., None, None]
        self._weak_keys, self._weak_values = ((tensor * strength[..., None])[:, :, None] for tensor in (keys, values))

    def __call__(self, row: int, source: Tensor, target: Tensor) -> Tensor:
        """The four passes follow each other, so that only the first has to fetch the state from memory."""
        torch.mul(source, self._kept[row], out=target)
        target.addcmul_(self._keys[row], torch.baddbmm(self._weak_values[row], self._weak_keys[row], target, alpha=-1))
        return torch.bmm(self._queries[row], target).transpose(0, 1)
