"""Torch's dtypes, by name and beside ours."""

from __future__ import annotations

import torch

from p2psync._errors import ProtocolError
from p2psync._format.dtypes import BY_NAME, DType

DTYPE_NAMES = {d: str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
OURS = {
    dtype: BY_NAME.setdefault(name, DType(name, dtype.itemsize, dtype.is_floating_point, dtype.is_complex))
    for dtype, name in DTYPE_NAMES.items()
}
_TORCHS: dict[object, torch.dtype] = {ours: dtype for dtype, ours in OURS.items()}


def as_torch(dtype: object) -> torch.dtype:
    """For the dtype of a peer's tensor."""
    try:
        return _TORCHS[dtype]
    except KeyError:
        raise ProtocolError(
            f"the peer has a tensor of the dtype {dtype}, which torch {torch.__version__} lacks. Upgrade torch."
        ) from None
