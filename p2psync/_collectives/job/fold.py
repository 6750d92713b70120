"""torch.distributed's reduce operations, on raw bytes. The same shares in the same order give the same bits."""

from __future__ import annotations

import functools

import torch

from p2psync import _native
from p2psync._format.torch_dtypes import DTYPE_NAMES


@functools.cache
def supports(op: str, dtype: torch.dtype) -> bool:
    try:
        nothing = memoryview(bytearray())
        fold(op, dtype, [nothing], nothing, divisor=2 if op == "AVG" else 1)
    except ValueError:
        return False
    return True


def fold(op: str, dtype: torch.dtype, shares: list[memoryview], out: memoryview, *, divisor: float = 1) -> None:
    """`out` may be one of the shares. For PREMUL_SUM, each rank has multiplied its own values."""
    _native.fold("SUM" if op in ("AVG", "PREMUL_SUM") else op, DTYPE_NAMES[dtype], shares, out, divisor)
