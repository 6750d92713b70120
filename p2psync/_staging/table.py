"""Describes tensors to the extension, in the table that csrc/plan.h defines."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from p2psync._errors import UnsupportedValueError
from p2psync._staging.placements import Placement

# Gives {"conj": True} or {"neg": True} for a lazy view. Tensor.is_conj and is_neg release the GIL, and beside
# a busy Python thread, winning it back for each tensor takes hundreds of times longer than the question.
_lazy_bits = torch._C._get_tensor_metadata  # type: ignore[attr-defined]


def describe(placements: Iterable[Placement], *, strided: bool = True) -> tuple[list[int], list[Placement]]:
    """The table for tensors on one device, and the placements that are left for torch to copy."""
    table: list[int] = []
    left = []
    for tensor, offset in placements:
        size = tensor.nbytes
        if size == 0:
            continue
        address, item = tensor.data_ptr(), tensor.itemsize
        if address <= tensor.storage_offset() * item:
            raise UnsupportedValueError(
                f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} has no memory behind it. If FSDP "
                "or an offloading hook has freed it, use the model's state_dict() instead."
            )
        if _lazy_bits(tensor):
            left.append((tensor, offset))
        elif tensor.is_contiguous():
            table += (address, offset, size, 0)
        elif strided:
            table += (address, offset, item, tensor.dim(), *tensor.shape, *tensor.stride())
        else:
            left.append((tensor, offset))
    return table, left
