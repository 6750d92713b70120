"""From a peer's msgpack to a skeleton, within a budget of memory.

One byte can stand for an object of 40, and six for one of 200. So the tree is built as it is read, and each
object is charged as it is made.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np

from p2psync._format import slots
from p2psync._format.dtypes import decode_numpy_dtype
from p2psync._format.slots import BlobSpec, Slot
from p2psync._format.values import ATOM_DECODERS, CONTAINERS, MAPPINGS, MAX_DEPTH, PLAIN, SETS, TORCH_TAGS
from p2psync._text import format_bytes, printable

# What a tree may expand to, for each of its bytes. With the buffers that it arrives in, that stays under 30.
MAX_EXPANSION = 25
# A small tree may hold anything.
FREE_BYTES = 32 << 20
# No value, and no container but for its items, is charged more than this beyond `MAX_EXPANSION` times its bytes.
WORST_VALUE_BYTES, WORST_CONTAINER_BYTES = 400, 2000

# The longest array that is not a container: a shape, or the fields of a numpy dtype.
_MAX_FIELDS = 4096
# Delivery copies the containers that lead to a slot twice.
_COPIES = 3
# A slot with its closure, and the value that it becomes. The first over each blob is the tensor's own cost.
_SLOT_BYTES = 400
_NAMES_SHARED = 4096
_ARRAY_MARKERS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
# These take one byte. Python itself shares only those from -5.
_SMALL_INTEGERS = {number: number for number in range(-32, 257)}


class TooLarge(Exception):
    """The tree would take more memory than its size allows."""


def allowance(size: int) -> int:
    return max(FREE_BYTES, MAX_EXPANSION * size)


def _too_large(size: int) -> TooLarge:
    most = format_bytes(allowance(size))
    return TooLarge(f"{format_bytes(size)} of names and Python values would take more than {most} of memory")


class Reader:
    """Untrusted msgpack, a value at a time. What is wrong with it surfaces as any built-in exception."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self._left = [allowance(len(data))]  # shared with the hook, which must not refer back to us
        left, size = self._left, len(data)

        def charge_array(items: tuple[Any, ...]) -> tuple[Any, ...]:
            left[0] -= 64 + 40 * len(items)
            if left[0] < 0:
                raise _too_large(size)
            return items

        self._unpacker = msgpack.Unpacker(
            max_buffer_size=len(data) + 1,
            max_array_len=_MAX_FIELDS,
            max_map_len=0,
            use_list=False,
            unicode_errors="surrogatepass",
            list_hook=charge_array,
            object_hook=_no_map,
            ext_hook=_no_extension,
        )
        self._unpacker.feed(data)

    def array_length(self) -> int:
        """Of the array that comes next. Its items come after."""
        return int(self._unpacker.read_array_header())

    def small_value(self) -> Any:
        """It is charged only while it is read."""
        before = self._left[0]
        value = self._unpacker.unpack()
        self._left[0] = before
        return value

    def skeleton(self, blobs: Sequence[BlobSpec]) -> Any:
        self._blobs = blobs
        self._known: dict[object, Slot] = {}  # equal nodes share a slot, which keeps tied tensors tied
        self._seen: set[int] = set()
        self._names: dict[str, str] = {}
        self._slots_read = 0
        skeleton = self._value(0, True)
        slots.check_copies(self._known.values(), blobs)
        return skeleton

    def _charge(self, size: int) -> None:
        self._left[0] -= size
        if self._left[0] < 0:
            raise _too_large(len(self._data))

    def _value(self, depth: int, holds_data: bool) -> Any:
        unpacker = self._unpacker
        if self._data[unpacker.tell()] not in _ARRAY_MARKERS:
            return self._plain(unpacker.unpack())
        if (count := unpacker.read_array_header() - 1) < 0:
            raise ValueError("a value with no kind")
        tag = unpacker.unpack()
        if tag in CONTAINERS:
            return self._container(CONTAINERS[tag], count, depth, holds_data)
        if tag in TORCH_TAGS:
            slots.learn_torch()
        if not (tag in ATOM_DECODERS or tag == "scalar" or (holds_data and tag in slots.DECODERS)):
            raise ValueError(f"the unknown kind of value '{printable(tag, 40)}'")
        if count > _MAX_FIELDS:
            raise ValueError("a value with too many parts")
        before = self._left[0]
        fields = tuple([unpacker.unpack() for _ in range(count)])
        arrays, self._left[0] = before - self._left[0], before
        if tag in slots.DECODERS:
            return self._slot(tag, fields, arrays)
        if tag == "scalar":
            dtype, data = fields
            value = np.ndarray((), decode_numpy_dtype(dtype), buffer=memoryview(data))[()]
        else:
            value = ATOM_DECODERS[tag](*fields)
        self._charge(_size(value) + 32 * count + 2 * arrays)
        return value

    def _plain(self, value: Any) -> Any:
        kind = type(value)
        if kind is int and value in _SMALL_INTEGERS:
            return _SMALL_INTEGERS[value]
        if kind is str:
            if value in self._names:
                return self._names[value]
            if len(self._names) < _NAMES_SHARED:
                self._names[value] = value
        elif kind not in PLAIN and kind not in (int, bytes):
            raise ValueError(f"a bare {kind.__name__}")
        if kind is not bool and value is not None and (kind is not bytes or len(value) > 1):
            self._charge(_size(value))
        return value

    def _slot(self, tag: str, fields: tuple[Any, ...], arrays: int) -> Slot:
        self._slots_read += 1
        key = (tag, fields)
        if (slot := self._known.get(key)) is None:
            self._known[key] = slot = slots.DECODERS[tag](self._blobs, *fields)
            if slot.blobs[0] in self._seen or arrays:
                self._charge(arrays + _SLOT_BYTES * (slot.blobs[0] in self._seen))
            self._seen.add(slot.blobs[0])
        return slot

    def _container(self, kind: type, count: int, depth: int, holds_data: bool) -> Any:
        if depth >= MAX_DEPTH:
            raise ValueError(f"more than {MAX_DEPTH} levels of nesting")
        read, slots_before, extra = self._value, self._slots_read, 0
        if kind not in MAPPINGS:
            holds_data &= kind not in SETS
            container = kind(read(depth + 1, holds_data) for _ in range(count))
        elif count % 2 == 0:
            raise ValueError("a key without a value")
        else:
            container, metadata = kind(), read(depth + 1, False)
            for _ in range(count // 2):
                key = read(depth + 1, False)
                container[key] = read(depth + 1, holds_data)
            if metadata is not None:
                container._metadata, extra = metadata, 320
        self._charge((_size(container) + extra) * (1 if self._slots_read == slots_before else _COPIES))
        return container


def _size(value: object) -> int:
    return sys.getsizeof(value) + 15 & -16


def _no_map(_: object) -> None:
    raise ValueError("a bare dict")


def _no_extension(*_: object) -> None:
    raise ValueError("a bare ExtType")
