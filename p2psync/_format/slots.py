"""The values that hold data: how each kind is taken apart into blobs, and put together again.

A blob is a dense tensor's bytes in row-major order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import Parameter

from p2psync._format.dtypes import (
    DTYPE_NAMES,
    DTYPES,
    QUANTIZED,
    Unsupported,
    decode_numpy_dtype,
    encode_numpy_dtype,
)

MAX_DIMENSIONS = 64
_PARAMETER, _REQUIRES_GRAD = 1, 2
# Sparse tensors may share their indices, and arrays their memory, but not to this extent.
_MAX_COPIES, _FREE_COPY_BYTES = 8, 64 << 20

_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}
_LAYOUTS = {str(layout).removeprefix("torch."): layout for layout in _PARTS}


class BlobSpec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int
    nbytes: int


def memory_key(tensor: torch.Tensor) -> object:
    """Equal for dense tensors that are tied: the same view of the same memory."""
    address = tensor.data_ptr()
    if not address or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return (address, tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device())


class BlobTable:
    """Numbers the blobs of a state. Tied tensors get one number."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[object, int] = {}

    def add(self, tensor: torch.Tensor) -> int:
        new = len(self.tensors)
        number = self._numbers.setdefault(tensor.data_ptr(), new)
        if number != new:  # few tensors share an address, and only those are worth a closer look
            self._numbers.setdefault(("view", memory_key(self.tensors[number])), number)
            number = self._numbers.setdefault(("view", memory_key(tensor)), new)
        if number == new:
            self.tensors.append(tensor)
        return number


def is_shape(shape: Any) -> bool:
    if type(shape) is not tuple or len(shape) > MAX_DIMENSIONS or not all(type(n) is int and n >= 0 for n in shape):
        return False
    return 0 not in shape or math.prod(max(n, 1) for n in shape) < 2**56  # an empty tensor's strides must fit too


def checked_shape(shape: Any) -> tuple[int, ...]:
    if not is_shape(shape):
        raise ValueError("an invalid shape")
    return tuple(shape)


@dataclass(eq=False, slots=True)
class Slot:
    """Stands in a skeleton for a value whose data has not arrived."""

    kind: str
    """`"tensor"`, `"array"`, `"bytes"`, `"quantized"`, or a sparse layout."""
    dtype: object
    shape: tuple[int, ...]
    blobs: tuple[int, ...]
    assemble: Callable[..., Any]
    """Makes the value from a tensor for each blob. It shares their memory where it can."""
    flags: int = 0

    @property
    def signature(self) -> tuple[str, object, tuple[int, ...]]:
        return self.kind, self.dtype, self.shape

    @property
    def nbytes(self) -> int:
        """Of a dense tensor or an array."""
        dtype: Any = self.dtype
        return math.prod(self.shape) * int(dtype.itemsize)

    def build(self, blob: Callable[[int], torch.Tensor]) -> Any:
        return self.dress(self.assemble(*map(blob, self.blobs)))

    def dress(self, value: Any) -> Any:
        """Make it a `Parameter`, or have it require a gradient, as the original did."""
        if self.flags & _PARAMETER:
            return Parameter(value, requires_grad=bool(self.flags & _REQUIRES_GRAD))
        return value.requires_grad_() if self.flags & _REQUIRES_GRAD else value


def signature(value: torch.Tensor | np.ndarray[Any, Any]) -> tuple[str, object, tuple[int, ...]]:
    """What `Slot.signature` would be for this value."""
    if isinstance(value, np.ndarray):
        return "array", value.dtype, value.shape
    kind = "tensor" if value.layout == torch.strided else str(value.layout).removeprefix("torch.")
    return "quantized" if value.is_quantized else kind, value.dtype, tuple(value.shape)


def parts_of_sparse(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Its indices and values, in its own memory. A layout that cannot travel has none."""
    return [getattr(tensor.detach(), part)() for part in _PARTS.get(tensor.layout, ())]


def _encode_tensor(tensor: torch.Tensor, blobs: BlobTable) -> object:
    flags = _PARAMETER * (type(tensor) is Parameter) | _REQUIRES_GRAD * tensor.requires_grad
    if tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized):
        return ("tensor", blobs.add(tensor), flags)
    if tensor.is_meta:
        raise Unsupported("it is on the meta device and has no data. Load or initialise it first.")
    if tensor.is_nested or (tensor.layout != torch.strided and tensor.layout not in _PARTS):
        raise Unsupported("nested and mkldnn tensors cannot travel. Convert it to dense tensors.")
    if tensor.is_quantized:
        return _encode_quantized(tensor, blobs)
    parts = tuple(map(blobs.add, parts_of_sparse(tensor)))
    coalesced = tensor.is_sparse and tensor.is_coalesced()
    return ("sparse", signature(tensor)[0], tuple(tensor.shape), parts, coalesced, flags)


def _encode_quantized(tensor: torch.Tensor, blobs: BlobTable) -> object:
    head = ("quantized", DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), blobs.add(tensor.int_repr()))
    if tensor.qscheme() == torch.per_tensor_affine:
        return (*head, None, tensor.q_scale(), tensor.q_zero_point())
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return (*head, tensor.q_per_channel_axis(), blobs.add(scales), blobs.add(zero_points))


def _encode_array(array: np.ndarray[Any, Any], blobs: BlobTable) -> object:
    dtype = encode_numpy_dtype(array.dtype)
    flat = np.require(array, requirements=["C", "W"]).reshape(-1)
    data = torch.from_numpy(flat.view(np.uint8)) if array.nbytes else torch.empty(0, dtype=torch.uint8)
    return ("array", dtype, array.shape, blobs.add(data))


def _encode_bytes(data: bytes, blobs: BlobTable) -> object:
    return ("bytes", blobs.add(torch.frombuffer(bytearray(data), dtype=torch.uint8)))


def _spec(blobs: Sequence[BlobSpec], number: object) -> BlobSpec:
    if type(number) is not int or not 0 <= number < len(blobs):
        raise ValueError("a reference to a tensor that is not there")
    return blobs[number]


def _raw(blobs: Sequence[BlobSpec], number: int) -> BlobSpec:
    if _spec(blobs, number).dtype != torch.uint8:
        raise ValueError("raw bytes of another dtype than uint8")
    return blobs[number]


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _decode_tensor(blobs: Sequence[BlobSpec], blob: int, flags: int) -> Slot:
    spec = _spec(blobs, blob)
    if flags & _REQUIRES_GRAD and not (spec.dtype.is_floating_point or spec.dtype.is_complex):
        raise ValueError("an integer tensor that requires a gradient")
    return Slot("tensor", spec.dtype, spec.shape, (blob,), _same, flags)


def _decode_sparse(
    blobs: Sequence[BlobSpec], kind: str, shape: Any, parts: tuple[int, ...], coalesced: bool, flags: int
) -> Slot:
    layout = _LAYOUTS[kind]
    *_, values = (_spec(blobs, part) for part, _ in zip(parts, _PARTS[layout], strict=True))

    def assemble(*tensors: Any) -> torch.Tensor:
        # Unchecked, an index out of range would make later operations write outside the tensor.
        if layout == torch.sparse_coo:
            indices, data = tensors
            return torch.sparse_coo_tensor(indices, data, shape, check_invariants=True, is_coalesced=coalesced)
        compressed, plain, data = tensors
        return torch.sparse_compressed_tensor(compressed, plain, data, shape, layout=layout, check_invariants=True)

    return Slot(kind, values.dtype, checked_shape(shape), parts, assemble, int(flags))


def _decode_quantized(
    blobs: Sequence[BlobSpec], name: str, shape: Any, blob: int, axis: int | None, scale: Any, zero_point: Any
) -> Slot:
    dtype = DTYPES[name]
    if _spec(blobs, blob).nbytes != -(-math.prod(checked_shape(shape)) * dtype.itemsize // QUANTIZED[name]):
        raise ValueError("a quantized tensor of the wrong size")
    if axis is not None and not _spec(blobs, scale).shape == _spec(blobs, zero_point).shape == (shape[axis],):
        raise ValueError("a quantized tensor with the wrong number of scales")

    def assemble(data: torch.Tensor, *channels: torch.Tensor) -> torch.Tensor:
        if axis is None:
            tensor = torch._empty_affine_quantized(shape, scale=scale, zero_point=zero_point, dtype=dtype)
        else:
            tensor = torch._empty_per_channel_affine_quantized(
                shape, scales=channels[0].clone(), zero_points=channels[1].clone(), axis=axis, dtype=dtype
            )
        raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        raw[: data.nbytes] = data.reshape(-1).view(torch.uint8)
        return tensor

    return Slot("quantized", dtype, shape, (blob,) if axis is None else (blob, scale, zero_point), assemble)


def _decode_array(blobs: Sequence[BlobSpec], description: Any, shape: Any, blob: int) -> Slot:
    dtype = decode_numpy_dtype(description)
    if _raw(blobs, blob).nbytes != math.prod(checked_shape(shape)) * dtype.itemsize:
        raise ValueError("an array of the wrong size")
    return Slot("array", dtype, shape, (blob,), lambda data: np.ndarray(shape, dtype, buffer=data.numpy()))


def _decode_bytes(blobs: Sequence[BlobSpec], blob: int) -> Slot:
    return Slot("bytes", torch.uint8, _raw(blobs, blob).shape, (blob,), lambda data: data.numpy().tobytes())


def check_copies(slots: Iterable[Slot], blobs: Sequence[BlobSpec]) -> None:
    """Building these may copy their blobs. Many values over one blob would get round the limits on size."""
    copied = sum(blobs[blob].nbytes for slot in slots if slot.kind != "tensor" for blob in slot.blobs)
    if copied > _FREE_COPY_BYTES and copied > _MAX_COPIES * sum(blob.nbytes for blob in blobs) + _FREE_COPY_BYTES:
        raise ValueError("too many values that share their data")


ENCODERS: dict[type, Callable[[Any, BlobTable], object]] = {
    torch.Tensor: _encode_tensor,
    Parameter: _encode_tensor,
    np.ndarray: _encode_array,
    bytes: _encode_bytes,
}
DECODERS: dict[str, Callable[..., Slot]] = {
    "tensor": _decode_tensor,
    "sparse": _decode_sparse,
    "quantized": _decode_quantized,
    "array": _decode_array,
    "bytes": _decode_bytes,
}
