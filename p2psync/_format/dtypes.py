"""The dtypes of blobs, by the names that torch gives them, and descriptions of numpy's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    """There is one for each name."""

    name: str
    itemsize: int
    is_floating_point: bool = False
    is_complex: bool = False

    def __str__(self) -> str:
        return self.name


_NARROW = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)]
_INTEGERS = {
    1: ["bool", "int8", "uint8", *_NARROW, "qint8", "quint8", "quint4x2", "quint2x4"],
    2: ["int16", "uint16"],
    4: ["int32", "uint32", "qint32"],
    8: ["int64", "uint64"],
}
_BITS = {1: ["bits1x8", "bits2x4", "bits4x2", "bits8"], 2: ["bits16"]}
_FLOATS = {
    1: ["float4_e2m1fn_x2", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"],
    2: ["bfloat16", "float16"],
    4: ["float32"],
    8: ["float64"],
}
_COMPLEX = {4: ["complex32"], 8: ["complex64"], 16: ["complex128"]}

BY_NAME = {
    name: DType(name, size, kind is _FLOATS, kind is _COMPLEX)
    for kind in (_INTEGERS, _BITS, _FLOATS, _COMPLEX)
    for size, names in kind.items()
    for name in names
}
"""`torch_dtypes` adds those that a later torch has."""
UINT8 = BY_NAME["uint8"]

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
