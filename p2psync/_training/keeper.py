"""Remembering a state as a block ends, at a cost that can be paid on every step.

Small tensors are copied. The others are *watched*: they stay where they are, and go into the state's fingerprint.
Nothing here waits for a device.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from p2psync._format import tree
from p2psync._signals import uninterrupted

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
_form = operator.attrgetter("shape", "dtype", "device")


def detached(value: Any, tensors: dict[int, Tensor]) -> Any:
    """A copy that shares only its tensors with `value`. They are added to `tensors`, by id."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if isinstance(value, Tensor):
        tensors[id(value)] = value
        return value
    if kind in (list, tuple):
        flat = _IMMUTABLE.issuperset(map(type, value))
        return kind(value if flat else [detached(item, tensors) for item in value])
    if kind is dict:
        return {key: detached(item, tensors) for key, item in value.items()}
    if isinstance(value, Mapping):
        return tree.map_leaves(value, lambda _, leaf: detached(leaf, tensors))
    return value.copy() if kind in (set, np.ndarray) else value


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


class Kept:
    """A state as it was when a block ended. It is valid until the next one begins."""

    def __init__(
        self, state: Any, originals: Sequence[Tensor], copies: Sequence[Tensor], watched: Callable[[], Sequence[Tensor]]
    ) -> None:
        self._state = state
        self._originals = originals
        self.copies = copies
        self.watched = watched
        """Gives the tensors that were left in place."""

    def state(self) -> Any:
        copies = dict(zip(map(id, self._originals), self.copies, strict=True))
        return tree.map_leaves(self._state, lambda _, leaf: copies.get(id(leaf), leaf))


class Keeper:
    """Keeps one object's state from block to block, in memory that it reuses."""

    def __init__(self, copied_bytes: int) -> None:
        """It copies the smallest tensors, up to this much in all."""
        self._copied_bytes = copied_bytes
        self._forms: list[object] = []
        self._batches: list[tuple[list[int], list[Tensor]]] = []
        self._left: list[int] = []

    @property
    def leaves_buffers(self) -> bool:
        """Whether some of the tensors were too large to be copied."""
        return bool(self._left)

    def keep_copy(self, state: Any) -> Kept:
        """Keep a state whose containers and arrays may change too."""
        found: dict[int, Tensor] = {}
        state = detached(state, found)
        parameters = [tensor for tensor in found.values() if isinstance(tensor, Parameter)]
        others = [tensor for tensor in found.values() if not isinstance(tensor, Parameter)]
        return self.keep(state, others, lambda: parameters)

    def keep(self, state: Any, tensors: Sequence[Tensor], watched: Callable[[], Sequence[Tensor]]) -> Kept:
        """Keep a state of which only tensors can change. Those that `watched` gives are never copied."""
        if (forms := list(map(_form, tensors))) != self._forms:
            with uninterrupted("the end of a block"), torch.inference_mode(False):
                self._arrange(tensors, forms)
        originals: list[Tensor] = []
        copies: list[Tensor] = []
        # Not `no_grad`: a Ctrl-C at its edge would leave the training thread without gradients.
        for positions, batch in self._batches:
            sources = [tensors[position] for position in positions]
            torch._foreach_copy_(batch, [source.detach() if source.requires_grad else source for source in sources])
            originals += sources
            copies += batch
        left = [tensors[position] for position in self._left]
        return Kept(state, originals, copies, (lambda: [*watched(), *left]) if left else watched)

    def _arrange(self, tensors: Sequence[Tensor], forms: list[Any]) -> None:
        """Batch the small tensors by dtype and device, since each such batch is one kernel on a GPU."""
        alike: defaultdict[object, list[int]] = defaultdict(list)
        left, room = set(range(len(tensors))), self._copied_bytes
        for size, position in sorted((tensor.nbytes, at) for at, tensor in enumerate(tensors) if _is_plain(tensor)):
            if (room := room - size) < 0:
                break
            alike[tensors[position].dtype, tensors[position].device].append(position)
            left.remove(position)
        self._batches = [(batch, [torch.empty_like(tensors[at]) for at in batch]) for batch in alike.values()]
        self._forms, self._left = forms, sorted(left)
