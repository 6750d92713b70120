"""The outline of a `torch.save` file: its containers and plain values, with a `Stored` for each tensor.

It needs no torch, and runs nothing. Whatever the pickle names is replaced by a stand-in that does nothing.
"""

from __future__ import annotations

import collections
import io
import math
import pickle
import struct
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO, ClassVar, NamedTuple

from p2psync._checkpoints.formats.stored import Stored
from p2psync._format.dtypes import BY_NAME
from p2psync._format.slots import MAX_DIMENSIONS
from p2psync._store.files.held import Changed, HeldFile

LEGACY = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # the magic number of torch before 1.6, pickled
MAX_PICKLE_BYTES = 64 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends in the lengths of the name and of the extra field
_STORAGES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
# What torch loads as weights only, and a manifest can hold, beside tensors and dtypes.
_PLAIN = {
    "torch": {"Size", "device", "Tensor", "per_tensor_affine", "per_channel_affine", *BY_NAME},
    "torch._utils": {"_rebuild_sparse_tensor", "_rebuild_qtensor"},
    "torch.nn.parameter": {"Parameter"},
    "torch.serialization": {"_get_layout"},
    "numpy": {"ndarray"},
    "numpy.core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "_codecs": {"encode"},
    "builtins": {"set", "frozenset", "complex", "bytes"},
    "__builtin__": {"set", "frozenset", "complex", "bytes"},
}
_TUPLES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
_FIRST_ARGUMENT = ("_rebuild_parameter", "_rebuild_parameter_with_state")


class BreaksOff(ValueError):
    pass


class Outline(NamedTuple):
    state: Any
    is_plain: bool
    """It holds only tensors, arrays and plain values, so it can travel without its pickle."""


def records(file: BinaryIO) -> dict[str, range]:
    """Where each member of a zip archive lies, in order. Raises `zipfile.BadZipFile`. No member is read."""
    found = {}
    try:
        with zipfile.ZipFile(file) as archive:
            for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
                file.seek(member.header_offset)
                start = file.tell() + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
                found[member.filename] = range(start, start + member.compress_size)
    except (struct.error, ValueError, OverflowError, NotImplementedError, OSError) as error:
        raise zipfile.BadZipFile(error) from None
    return found


def pickle_of(file: HeldFile) -> bytes:
    """The start of an archive's pickle. Nothing if it is no archive."""
    try:
        if file.read(0, 2) == b"PK":
            with zipfile.ZipFile(file.reader()) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                return archive.open(name).read(min(MAX_PICKLE_BYTES, 1000 * file.size))
    except Changed:
        raise
    except Exception:  # what a damaged archive raises depends on where the damage is
        return b""
    return b""


def read(file: HeldFile) -> Outline:
    """Raises `ValueError` or `zipfile.BadZipFile`. The tensors of the format before 1.6 have no spans."""
    if file.read(0, len(LEGACY)) == LEGACY:
        return _read_legacy(file)
    members = {name.partition("/")[2]: span for name, span in records(file.reader()).items() if span.stop <= file.size}
    reader = _Reader(io.BytesIO(data := pickle_of(file)), members)
    state = reader.read()
    return Outline(state, reader.is_plain and data.startswith(b"\x80\x02"))


def _read_legacy(file: HeldFile) -> Outline:
    """Five pickles, and then each storage after its length."""
    source, sizes = io.BytesIO(file.read(0, MAX_PICKLE_BYTES)), dict[object, int]()
    values, is_plain = [], True
    for _ in range(5):
        values.append((reader := _Reader(source, {})).read())
        sizes, is_plain = sizes | reader.storages, is_plain and reader.is_plain
    if source.tell() + sum(8 + size for size in sizes.values()) > file.size:
        raise BreaksOff
    return Outline(values[3], is_plain)


class _StandIn:
    """For any class or function, and for what it makes."""

    name = ""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def _ignore(self, *_: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class _Storage(NamedTuple):
    dtype: str
    span: range


class _Large(tuple[Any, ...]):
    """A few bytes can nest a tuple so that to hash it takes for ever."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _bounded(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_tuple(reader: Any) -> None:
        load(reader)
        if len(made := reader.stack[-1]) > MAX_DIMENSIONS or any(isinstance(item, tuple) for item in made):
            reader.stack[-1] = _Large(made)

    return load_tuple


class _Reader(pickle._Unpickler):
    """The one in Python, since the one in C allocates whatever a pickle claims for its memo."""

    _usual: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch
    dispatch: ClassVar[dict[int, Any]] = {
        **_usual,
        **dict(zip(_TUPLES, map(_bounded, map(_usual.__getitem__, _TUPLES)), strict=True)),
        pickle.BYTEARRAY8[0]: _usual[pickle.BINBYTES8[0]],  # which would allocate what it claims, too
    }

    def __init__(self, source: io.BytesIO, members: dict[str, range]) -> None:
        super().__init__(source, encoding="utf-8")
        self._source, self._members = source, members
        self.storages: dict[object, int] = {}
        self.is_plain = True

    def read(self) -> Any:
        try:
            return self.load()
        except Exception as error:  # what a damaged pickle raises depends on where the damage is
            is_at_end = not self._source.read(1) and self._source.tell() < MAX_PICKLE_BYTES
            raise (BreaksOff if is_at_end else ValueError)(type(error).__name__) from None

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in (("collections", "OrderedDict"), ("collections", "Counter")):
            return lambda *given: collections.OrderedDict(*given)
        if module == "torch._utils" and name.startswith("_rebuild_tensor"):
            return lambda *given: _tensor(*given[:4], dtype=given[6].name if name.endswith("v3") else None)
        if module == "torch._utils" and name in _FIRST_ARGUMENT:
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda build, _, given, __: build(*given)
        if (module, name) == ("numpy", "dtype"):
            return lambda code, *_: self._numpy_dtype(code)
        is_storage = module in ("torch", "torch.storage") and name.removesuffix("Storage") in _STORAGES
        self.is_plain &= is_storage or name in _PLAIN.get(module, ())
        return type("StandIn", (_StandIn,), {"name": name})

    def _numpy_dtype(self, code: str) -> _StandIn:
        self.is_plain &= not code.startswith("O")
        return _StandIn()

    def persistent_load(self, pid: Any) -> object:
        if pid[0] != "storage":  # the source of a module's class, in the format before 1.6
            self.is_plain = False
            return pid[1]
        dtype = _STORAGES[pid[1].name.removesuffix("Storage")]
        self.storages[pid[2]] = size = pid[4].__index__() * BY_NAME[dtype].itemsize
        span = self._members.get(f"data/{pid[2]}", range(0))
        return _Storage(dtype, span if len(span) == size else range(0))  # a compressed one lies nowhere


def _tensor(storage: _Storage, offset: int, shape: Any, strides: Any, *, dtype: str | None) -> Stored:
    width, shape = BY_NAME[dtype := dtype or storage.dtype].itemsize, tuple(shape)
    if len(shape) > MAX_DIMENSIONS or not all(
        type(number) is int and 0 <= number < 2**63 for number in (offset, *shape, *strides)
    ):
        raise ValueError
    steps = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    count = 1 + sum((size - 1) * stride for size, stride in steps) if all(shape) else 0
    is_dense = all(stride == math.prod(size for size, _ in steps[n + 1 :]) for n, (_, stride) in enumerate(steps))
    span = storage.span[offset * width : (offset + count) * width]
    return Stored("", dtype, shape, span if len(span) == count * width else range(0), not is_dense)
