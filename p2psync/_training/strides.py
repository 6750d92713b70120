"""Strides, which travel as notes beside a state: a matrix product rounds otherwise when its operands lie otherwise.

The bytes of a tensor always travel in row-major order.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from p2psync._delivery import shards, tensors
from p2psync._delivery.fit import is_dense
from p2psync._format.slots import Slot, checked_shape

Strides = tuple[int, ...]


def _fill_memory(shape: tuple[int, ...], strides: Strides) -> bool:
    """Whether they give each element a place of its own, and leave no gaps."""
    size = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length != 1 and stride != size:
            return False
        size *= length
    return size > 0 and all(stride <= size for stride in strides)


def noted(value: object, beside: Tensor | None = None) -> Strides | None:
    """Its strides, unless a joiner would choose as well: those of the parameter `beside` it, or else row-major ones."""
    if not isinstance(value, Tensor) or not is_dense(value) or shards.is_sharded(value) or tensors.is_wrapper(value):
        return None
    if beside is not None and is_dense(beside) and beside.shape == value.shape:
        is_usual = value.stride() == beside.stride() or (value.is_contiguous() and beside.is_contiguous())
    else:
        is_usual = value.is_contiguous()
    return None if is_usual or not _fill_memory(tuple(value.shape), value.stride()) else value.stride()


def pattern(leaf: object, note: Any) -> Tensor | None:
    """A tensor without memory that lends a peer's strides, if it noted any. Invalid ones raise `ValueError`."""
    if note is None or not isinstance(leaf, Slot) or leaf.kind != "tensor":
        return None
    if not _fill_memory(leaf.shape, strides := checked_shape(note)):
        raise ValueError("strides that do not fit their tensor")
    return torch.empty_strided(leaf.shape, strides, dtype=torch.uint8, device="meta")
