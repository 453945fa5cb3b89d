"""Mamba-2's selective scan. For each head and token, with a state S of [key size, value size]:

    S = exp(decay) S + k (strength v);   output = q S

Mamba's own names for q, k, v and `strength` are C, B, x and dt. Queries and keys are [rows, groups, key size], and
neighbouring heads share those of a group. Values are [rows, heads, value size]; `decay` and `strength` [rows, heads].
"""

import torch
from torch import Tensor

from prefixq_engine.backends.operations import DeltaInputs
from prefixq_engine.backends.reference.delta_rule import CHUNK, LEAST_DECAY


def chunked_scan(inputs: DeltaInputs, source: Tensor, target: Tensor) -> Tensor:
    """Takes the rows of one sequence from the state `source`, and returns their outputs.

    The state after them is left in `target`, which may be `source`.
    """
    outputs = []
    for start in range(0, len(inputs.values), CHUNK):
        outputs.append(_scan_chunk(inputs.rows(slice(start, start + CHUNK)), source, target))
        source = target
    return torch.cat(outputs)


def _scan_chunk(inputs: DeltaInputs, source: Tensor, target: Tensor) -> Tensor:
    heads_in_a_group = len(source) // inputs.keys.shape[1]
    q = inputs.queries.transpose(0, 1).repeat_interleave(heads_in_a_group, 0)  # [heads, rows, key size]
    k = inputs.keys.transpose(0, 1).repeat_interleave(heads_in_a_group, 0)
    updates = (inputs.values * inputs.strength[..., None]).transpose(0, 1)  # [heads, rows, value size]

    total = inputs.decay.T[..., None].clamp(min=LEAST_DECAY).cumsum(1)  # [heads, rows, 1]
    between = (total - total.mT).clamp_(LEAST_DECAY, 0).exp_().tril_()  # From the column's token to the row's.
    since_start = total.clamp(min=LEAST_DECAY).exp_()

    outputs = torch.bmm(q * since_start, source).baddbmm_((q @ k.mT).mul_(between), updates)
    torch.mul(source, since_start[:, -1:], out=target).baddbmm_((k * between[:, -1, :, None]).mT, updates)
    return outputs.transpose(0, 1)
