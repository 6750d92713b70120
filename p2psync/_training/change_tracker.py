"""Remembering a state as a block ends, at a cost that can be paid on every step.

Small tensors are copied. Large ones stay where they are, and are watched: if one changes before a peer asks,
that peer waits for the next block to end. Nothing that runs in the training thread waits for a device.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from p2psync._format import tree
from p2psync._signals import uninterrupted

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
# Summing this much on every step takes about a millisecond. More, such as a quantized base, is summed only once.
_RESUMMED_BYTES = 16 << 20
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


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # inference tensors have none
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _checksum(tensor: Tensor) -> Tensor:
    raw = tensor.detach().reshape(-1).contiguous().view(torch.uint8)
    word = torch.uint8 if raw.storage_offset() % 8 or len(raw) % 8 else torch.int64
    return raw.view(word).sum(dtype=word)


@dataclass
class _Large:
    """A tensor that is too large to copy on every step without a reason."""

    tensor: Tensor
    version: int
    checksum: Tensor | None = None
    restless: bool = False
    """It changed between the last two blocks, and is expected to do so again."""
    silent: bool = False
    """It has changed without a new version, so it has to be copied from now on."""


class Kept:
    """A state as it was when a block ended. It is valid until the next one begins."""

    def __init__(
        self,
        state: Any,
        originals: Sequence[Tensor],
        copies: Sequence[Tensor],
        watched: Sequence[Tensor],
        summed: Sequence[_Large],
    ) -> None:
        self._state = state
        self._originals = originals
        self._copies = copies
        self._watched = watched
        self._versions = _versions(watched)
        self._summed = summed

    @property
    def devices(self) -> set[torch.device]:
        return {tensor.device for tensor in (*self._copies, *self._watched)}

    def state(self) -> Any:
        copies = dict(zip(map(id, self._originals), self._copies, strict=True))
        return tree.map_leaves(self._state, lambda _, leaf: copies.get(id(leaf), leaf))

    def changed(self, *, thorough: bool) -> tree.Path | None:
        """Where a tensor that was left in place has changed since. A thorough look waits for devices."""
        versions = zip(self._watched, self._versions, _versions(self._watched), strict=True)
        changed = {id(tensor) for tensor, then, now in versions if then != now}
        if thorough and not changed:
            for large in self._summed:
                if large.checksum is not None and not torch.equal(large.checksum, _checksum(large.tensor)):
                    large.silent = True
                    changed.add(id(large.tensor))
        return next(path for path, leaf in tree.leaves(self._state) if id(leaf) in changed) if changed else None


class ChangeTracker:
    """Keeps one object's state from block to block, in memory that it reuses."""

    def __init__(self, small_bytes: int, *, checksums: bool = False) -> None:
        """Checksums notice writes through `.data`, which leave a tensor's version as it was."""
        self._small_bytes = small_bytes
        self._checksums = checksums
        self._resums = False
        self._forms: list[object] = []
        self._batches: list[tuple[list[int], list[Tensor]]] = []
        self._large: dict[int, _Large] = {}

    def begin(self) -> None:
        """A block begins."""
        larges = self._large.values()
        for large, version in zip(larges, _versions([large.tensor for large in larges]), strict=True):
            large.restless = version != large.version

    def keep_copy(self, state: Any) -> Kept:
        """Keep a state whose containers and arrays may change too."""
        found: dict[int, Tensor] = {}
        state = detached(state, found)
        parameters = [tensor for tensor in found.values() if isinstance(tensor, Parameter)]
        return self.keep(state, [tensor for tensor in found.values() if not isinstance(tensor, Parameter)], parameters)

    def keep(self, state: Any, tensors: Sequence[Tensor], parameters: Sequence[Tensor]) -> Kept:
        """Keep a state of which only these tensors and parameters can change. Parameters are never copied."""
        originals: list[Tensor] = []
        copies: list[Tensor] = []
        in_place: list[_Large] = []
        if tensors:
            if (forms := list(map(_form, tensors))) != self._forms:
                with uninterrupted("the end of a block"), torch.inference_mode(False):
                    self._arrange(tensors, forms)
            # Not `no_grad`: a Ctrl-C at its edge would leave the training thread without gradients.
            for positions, batch in self._batches:
                sources = [tensors[position] for position in positions]
                torch._foreach_copy_(batch, [source.detach() if source.requires_grad else source for source in sources])
                originals += sources
                copies += batch
            for position, large in self._large.items():
                if self._renew(large, tensors[position]):
                    in_place.append(large)
                else:
                    originals.append(large.tensor)
                    copies.append(large.tensor.detach().clone())
        return Kept(state, originals, copies, [*parameters, *(large.tensor for large in in_place)], in_place)

    def _renew(self, large: _Large, tensor: Tensor) -> bool:
        """Note a large tensor as it is now. Returns whether it can stay in place."""
        (version,) = _versions([tensor])
        if tensor is not large.tensor or version != large.version:
            large.tensor, large.version, large.checksum = tensor, version, None
        if large.restless or large.silent:
            return False
        if self._checksums and (large.checksum is None or self._resums) and _is_plain(tensor):
            large.checksum = _checksum(tensor)
        return True

    def _arrange(self, tensors: Sequence[Tensor], forms: list[Any]) -> None:
        """Batch the small tensors by dtype and device, since each such batch is one kernel on a GPU."""
        alike: defaultdict[object, list[int]] = defaultdict(list)
        larges = {}
        for position, tensor in enumerate(tensors):
            if _is_plain(tensor) and tensor.nbytes <= self._small_bytes:
                alike[tensor.dtype, tensor.device].append(position)
            else:
                larges[position] = self._large.get(position) or _Large(tensor, -1)
        self._batches = [(batch, [torch.empty_like(tensors[at]) for at in batch]) for batch in alike.values()]
        self._forms, self._large = forms, larges
        plain = [large.tensor for large in larges.values() if _is_plain(large.tensor)]
        self._resums = sum(tensor.nbytes for tensor in plain) <= _RESUMMED_BYTES
