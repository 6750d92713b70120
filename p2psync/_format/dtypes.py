"""Names for torch's and numpy's dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

DTYPE_NAMES = {d: str(d).removeprefix("torch.") for d in vars(torch).values() if isinstance(d, torch.dtype)}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

# A tensor of one of these is more than its bytes: it also has a scale and a zero point.
# The value is how many elements share a byte.
QUANTIZED = {"qint8": 1, "quint8": 1, "qint32": 1, "quint4x2": 2, "quint2x4": 4}


class Unsupported(Exception):
    """A value cannot travel. Each container that this passes through adds its key to `path`."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.path: list[object] = []


def encode_numpy_dtype(dtype: np.dtype[Any]) -> object:
    """The description that `.npy` files use."""
    try:
        description = np.lib.format.dtype_to_descr(dtype)
        if decode_numpy_dtype(description) == dtype:
            return description
    except (TypeError, ValueError):
        pass
    raise Unsupported(f"numpy's dtype {dtype} cannot travel without pickle. Convert it to a plain dtype.")


def decode_numpy_dtype(description: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(_fields_as_lists(description))
    if dtype.hasobject:  # its bytes would be taken for pointers
        raise ValueError("a numpy dtype that holds objects")
    return dtype


def _fields_as_lists(description: Any) -> Any:
    """msgpack has one kind of array, while numpy tells a list of fields from the tuple that is one field."""
    if isinstance(description, str):
        return description
    return [(name, _fields_as_lists(inner), *shape) for name, inner, *shape in description]
