"""One forward pass's input, and the layers' only way to their state."""

from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from prefixq_engine.backends.operations import AttentionStep, RecurrentStep
from prefixq_engine.backends.staging import Staging
from prefixq_engine.scheduling.layout import Layout
from prefixq_engine.scheduling.piece import RecurrentStage
from prefixq_engine.state.kinds import KeyValues, Recurrent, StateKind
from prefixq_engine.state.pools import ModelState


class StepBackend(Protocol):
    """What a step needs of a `Backend`."""

    staging: Staging

    def attention_step(self, kind: KeyValues, slots: int, layout: Layout, staging: Staging) -> AttentionStep: ...

    def recurrent_step(self, kind: Recurrent, stages: list[RecurrentStage], staging: Staging) -> RecurrentStep: ...


class LastTokens(NamedTuple):
    """Those that the step before has chosen, on the device."""

    tokens: Tensor
    """Negative where the logits were not numbers."""
    index_by_key: Mapping[int, int]


class Step:
    """A layout's tables, on one device."""

    def __init__(
        self,
        backend: StepBackend,
        state: ModelState,
        layout: Layout,
        last: LastTokens | None = None,
        *,
        staging: Staging | None = None,
        only_attends: bool = False,
    ) -> None:
        """`last` is needed if the layout has pending tokens. `staging` replaces the backend's.

        A step that `only_attends` gets no tables for recurrent layers.
        """
        self._backend = backend
        self._state = state
        self._last = last
        self._staging = staging = staging or backend.staging
        self.layout = layout
        self.tokens = staging(np.maximum(layout.tokens, 0))
        if last is not None:
            self._fill_pending(last)
        self.positions = staging(layout.positions)
        self.sampled_rows = staging(layout.sampled_rows, staging.sampled_rows)

        self._attention: dict[StateKind, AttentionStep] = {}
        self._recurrence: dict[StateKind, RecurrentStep] = {}
        for kind in dict.fromkeys(state.kinds.values()):
            slots = state.slots(kind)
            if isinstance(kind, KeyValues):
                self._attention[kind] = backend.attention_step(kind, slots, layout, staging)
            elif not only_attends:
                self._recurrence[kind] = backend.recurrent_step(kind, layout.recurrent_stages(slots), staging)
        self._shared: dict[Hashable, Tensor] = {}

    @cached_property
    def narrowed(self) -> "Step":
        """A step of the sampled rows alone, in their order, for layers that read keys and values and write none."""
        staging = self._staging.narrowed
        return Step(self._backend, self._state, self.layout.narrowed, staging=staging, only_attends=True)

    def needs_every_row(self, layer: int) -> bool:
        """Whether anything reads this layer's results for rows that are not sampled, or there are no such rows."""
        is_last_with_state = layer == max(self._state.kinds)
        return not is_last_with_state or self.layout.all_rows or len(self.sampled_rows) == self.layout.rows

    def on(self, backend: StepBackend) -> "Step":
        """The same step with its tables on that backend's device."""
        return self if backend is self._backend else Step(backend, self._state, self.layout, self._last)

    def once(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Computes what several layers need, such as RoPE's rotations, for the first that asks."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def start_over(self) -> None:
        """Forgets what `once` has computed, so that the next pass computes it again."""
        self._shared.clear()

    def store_kv(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """Both are [rows, kv heads, size]. All pieces write before any reads, so they share a prefix within a step."""
        self._attention[self._state.kinds[layer]].write(self._state.key_values[layer], keys, values)

    def attend(self, layer: int, queries: Tensor, scale: float, sinks: Tensor | None = None) -> Tensor:
        """Each of the [rows, heads, size] attends to its past, as `layer` has stored it. See `AttentionStep`."""
        return self._attention[self._state.kinds[layer]].attend(self._state.key_values[layer], queries, scale, sinks)

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        """See `RecurrentStep`."""
        return self._recurrence[self._state.kinds[layer]].convolve(self._state.recurrent[layer], x, taps)

    def delta_rule(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        """See `RecurrentStep`."""
        recurrence = self._recurrence[self._state.kinds[layer]]
        return recurrence.delta_rule(self._state.recurrent[layer], queries, keys, values, decay, strength)

    def selective_scan(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, decay: Tensor, strength: Tensor
    ) -> Tensor:
        """See `RecurrentStep`."""
        recurrence = self._recurrence[self._state.kinds[layer]]
        return recurrence.selective_scan(self._state.recurrent[layer], queries, keys, values, decay, strength)

    def _fill_pending(self, last: LastTokens) -> None:
        """Copies the pending tokens on the device, so that the host need not wait for them."""
        rows, keys = self.layout.pending()
        if keys:
            targets, sources = self._backend.staging(np.array([rows, [last.index_by_key[key] for key in keys]]))
            tokens = last.tokens.to(self.tokens.device).index_select(0, sources)
            self.tokens.index_copy_(0, targets, tokens.clamp_(min=0))
