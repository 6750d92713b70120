"""The values that hold data: how each kind is taken apart into blobs, and put together again.

A blob is a dense tensor's bytes in row-major order. `torch_values` adds the kinds that take torch.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from p2psync import _torch
from p2psync._format.dtypes import UINT8, DType, decode_numpy_dtype, encode_numpy_dtype
from p2psync._torch import Tensor

MAX_DIMENSIONS = 64
PARAMETER, REQUIRES_GRAD = 1, 2
# Sparse tensors may share their indices, and arrays their memory, but not to this extent.
_MAX_COPIES, _FREE_COPY_BYTES = 8, 64 << 20


class BlobSpec(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    nbytes: int


ReadBlob = Callable[[int], tuple[BlobSpec, memoryview]]


def memory_key(tensor: Tensor) -> object:
    """Equal for dense tensors that are tied: the same view of the same memory."""
    address = tensor.data_ptr()
    if not address or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return id(tensor)
    return (address, tensor.dtype, tensor.shape, tensor.stride(), tensor.get_device())


class Ties:
    """Finds which dense tensors of a list are tied. The list may grow meanwhile."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._tensors, self._by_address, self._by_view = tensors, dict[int, int](), dict[object, int]()

    def first(self, tensor: Tensor, index: int) -> int:
        """The index of an earlier one that is tied to it, or else its own."""
        if (sharer := self._by_address.setdefault(tensor.data_ptr(), index)) == index:
            return index  # few tensors share an address, and only those are worth a closer look
        self._by_view.setdefault(memory_key(self._tensors[sharer]), sharer)
        return self._by_view.setdefault(memory_key(tensor), index)


def first_ties(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Ties(tensors).first, tensors, range(len(tensors))))


@dataclass(eq=False, slots=True)
class Run:
    """Bytes that travel exactly as a dense tensor of this dtype and shape would, although no tensor holds them."""

    dtype: DType
    shape: tuple[int, ...]
    source: Any
    """A memoryview, or whatever tells the snapshot that serves it where its bytes lie."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class BlobTable:
    """Numbers the blobs of a state. Tied ones get one number."""

    def __init__(self) -> None:
        self.values: list[Tensor | Run] = []
        self.dtypes: list[DType] = []
        self.flags: list[int] = []
        self._ties, self._runs = Ties(self.values), dict[object, int]()

    def add_tensor(self, tensor: Tensor, dtype: DType, flags: int) -> int:
        if (number := self._ties.first(tensor, len(self.values))) == len(self.values):
            self._append(tensor, dtype, flags)
        return number

    def add_run(self, run: Run, key: object = None) -> int:
        """Runs with one key are tied."""
        number = self._runs.setdefault(key or run, len(self.values))
        if number == len(self.values):
            self._append(run, run.dtype, 0)
        return number

    def _append(self, value: Tensor | Run, dtype: DType, flags: int) -> None:
        self.values.append(value)
        self.dtypes.append(dtype)
        self.flags.append(flags)


def is_shape(shape: Any) -> bool:
    if type(shape) is not tuple or len(shape) > MAX_DIMENSIONS:
        return False
    for size in shape:
        if type(size) is not int or size < 0:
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
    dtype: Any
    """A `DType`, or numpy's for an array."""
    shape: tuple[int, ...]
    blobs: tuple[int, ...]
    assemble: Callable[..., Any]
    """Makes a tensor from a tensor for each blob, and another value from its blob's bytes."""
    flags: int = 0

    @property
    def signature(self) -> tuple[str, object, tuple[int, ...]]:
        return self.kind, self.dtype, self.shape

    @property
    def nbytes(self) -> int:
        """Of a dense tensor or an array."""
        return math.prod(self.shape) * int(self.dtype.itemsize)

    @property
    def is_tensor(self) -> bool:
        """Whether building it takes torch."""
        return self.kind not in ("array", "bytes")

    def build(self, read: ReadBlob, *, copy: bool = False) -> Any:
        """The value, on the CPU. It shares the memory that `read` gives where it can, unless `copy` is set."""
        if self.is_tensor:
            return learn_torch()(self, read, copy)
        data = read(self.blobs[0])[1]
        value = self.assemble(data)
        return value.copy() if copy and self.kind == "array" else value


@functools.cache
def learn_torch() -> Callable[[Slot, ReadBlob, bool], Tensor]:
    """Add torch's values to the encoders and decoders. Returns what builds a tensor."""
    _torch.require("a state with tensors")
    from p2psync._format.torch_values import build

    return build


def _encode_run(run: Run, blobs: BlobTable) -> object:
    return ("tensor", blobs.add_run(run), 0)


def _encode_array(array: np.ndarray[Any, Any], blobs: BlobTable) -> object:
    dtype = encode_numpy_dtype(array.dtype)
    flat = np.require(array, requirements="C").reshape(-1)
    run = Run(UINT8, (array.nbytes,), flat.view(np.uint8).data if array.nbytes else memoryview(b""))
    place = ("memory", flat.ctypes.data, array.nbytes) if array.nbytes and flat.flags.writeable else None
    return ("array", dtype, array.shape, blobs.add_run(run, place))


def _encode_bytes(data: bytes, blobs: BlobTable) -> object:
    return ("bytes", blobs.add_run(Run(UINT8, (len(data),), memoryview(data))))


def spec_of(blobs: Sequence[BlobSpec], number: object) -> BlobSpec:
    if type(number) is not int or not 0 <= number < len(blobs):
        raise ValueError("a reference to a tensor that is not there")
    return blobs[number]


def _raw(blobs: Sequence[BlobSpec], number: int) -> BlobSpec:
    if spec_of(blobs, number).dtype != UINT8:
        raise ValueError("raw bytes of another dtype than uint8")
    return blobs[number]


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _decode_tensor(blobs: Sequence[BlobSpec], blob: int, flags: int) -> Slot:
    spec = spec_of(blobs, blob)
    if flags & REQUIRES_GRAD and not (spec.dtype.is_floating_point or spec.dtype.is_complex):
        raise ValueError("an integer tensor that requires a gradient")
    return Slot("tensor", spec.dtype, spec.shape, (blob,), _same, flags)


def _decode_array(blobs: Sequence[BlobSpec], description: Any, shape: Any, blob: int) -> Slot:
    dtype = decode_numpy_dtype(description)
    if _raw(blobs, blob).nbytes != math.prod(checked_shape(shape)) * dtype.itemsize:
        raise ValueError("an array of the wrong size")
    return Slot("array", dtype, shape, (blob,), lambda data: np.ndarray(shape, dtype, buffer=data))


def _decode_bytes(blobs: Sequence[BlobSpec], blob: int) -> Slot:
    return Slot("bytes", UINT8, _raw(blobs, blob).shape, (blob,), bytes)


def check_copies(slots: Iterable[Slot], blobs: Sequence[BlobSpec]) -> None:
    """Building these may copy their blobs. Many values over one blob would get round the limits on size."""
    copied = sum(blobs[blob].nbytes for slot in slots if slot.kind != "tensor" for blob in slot.blobs)
    if copied > _FREE_COPY_BYTES and copied > _MAX_COPIES * sum(blob.nbytes for blob in blobs) + _FREE_COPY_BYTES:
        raise ValueError("too many values that share their data")


ENCODERS: dict[type, Callable[[Any, BlobTable], object]] = {
    Run: _encode_run,
    np.ndarray: _encode_array,
    bytes: _encode_bytes,
}
DECODERS: dict[str, Callable[..., Slot]] = {
    "tensor": _decode_tensor,
    "array": _decode_array,
    "bytes": _decode_bytes,
}
