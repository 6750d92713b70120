"""Whether a tensor or an array can take a peer's value."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from p2psync._delivery.mismatch import describe
from p2psync._format.torch_values import signature


def is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


def why_unwritable(value: torch.Tensor | np.ndarray[Any, Any]) -> str | None:
    if isinstance(value, np.ndarray):
        return None if value.flags.writeable else "is read-only"
    if type(value) not in (torch.Tensor, Parameter):
        return f"is a {type(value).__name__}, not a plain tensor"
    if value.is_meta:
        return "is on the meta device (call to_empty() first)"
    if not is_dense(value):
        return None
    if value.numel() and value.data_ptr() <= value.storage_offset() * value.itemsize:
        return "has no memory behind it (FSDP or an offloading hook has freed it)"
    if not value.is_contiguous():
        reach = 0
        for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
            if size > 1 and stride <= reach:
                return "is expanded, so its elements share memory (clone it first)"
            reach += stride * (size - 1)
    return None


def why_unfit(theirs: tuple[str, object, tuple[int, ...]], target: torch.Tensor | np.ndarray[Any, Any]) -> str | None:
    """Why a value with this signature cannot be written into the target."""
    if reason := why_unwritable(target):
        return f"in the target {reason}"
    if signature(target) != theirs:
        return f"is {describe(*theirs)} at the peer, and {describe(*signature(target))} in the target"
    return None
