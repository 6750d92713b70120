"""torch.distributed's reduce operations, on raw bytes. The same shares in the same order give the same bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from p2psync._collectives.reduction import SERIAL

_OPS: dict[str, Callable[..., torch.Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,  # each rank has multiplied its own values
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


@functools.cache
def supports(op: str, dtype: torch.dtype) -> bool:
    try:
        share = memoryview(bytearray(dtype.itemsize))
        fold(op, dtype, [share, share], share, divisor=2 if op == "AVG" else 1)
    except (KeyError, RuntimeError, TypeError):
        return False
    return True


def fold(op: str, dtype: torch.dtype, shares: Sequence[memoryview], out: memoryview, *, divisor: float = 1) -> None:
    """`out` may be one of the shares. Narrow floats are summed in float32, and rounded once."""
    combine = _OPS[op]
    # One operation on 16-bit floats is computed in float32 as it is. Torch has none on 8-bit floats.
    is_narrow = dtype.is_floating_point and (
        dtype.itemsize == 1 or (dtype.itemsize == 2 and (len(shares) > 2 or divisor != 1))
    )
    wide = torch.float32 if is_narrow else dtype
    rounding = None if dtype.is_floating_point or dtype.is_complex else "trunc"
    columns = (torch.frombuffer(buffer, dtype=dtype).split(SERIAL) for buffer in (out, *shares))
    for target, total, *rest in zip(*columns, strict=True):
        result = target if wide == dtype and len(rest) == 1 else None
        total = total.to(wide)
        for values in rest:
            result = total = combine(total, values.to(wide), out=result)
        if divisor != 1:
            total = torch.div(total, divisor, rounding_mode=rounding, out=result)
        if total is not target:
            target.copy_(total)
