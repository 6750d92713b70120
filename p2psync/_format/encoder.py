"""From a nested state to msgpack. Values that hold data (tensors, arrays, long bytes) are taken out as *blobs*.

It writes as it goes. A tree of nodes would keep an object alive for each tensor, and those set off garbage
collections that double the time.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from p2psync import _torch
from p2psync._errors import UnsupportedValueError
from p2psync._format import slots, tree
from p2psync._format.dtypes import Unsupported, encode_numpy_dtype
from p2psync._format.values import ATOM_ENCODERS, MAPPINGS, MAX_DEPTH, PLAIN, SEQUENCES, SETS
from p2psync._packing import new_packer

# Longer bytes travel in chunks, where they can be resumed, and not in the manifest.
_MAX_INLINE_BYTES = 4096


class Encoder:
    def __init__(self, state: object) -> None:
        if _torch.in_use():
            slots.learn_torch()
        self.blobs = slots.BlobTable()
        """The values in it still alias the state."""
        self.values = self.containers = 0
        self.unusual: list[object] = []
        """The nodes of all values but containers, dense tensors and those that msgpack has itself."""
        self._out = new_packer()
        try:
            self._write(state, 0, True)
        except Unsupported as error:
            path = tuple(reversed(error.path))
            raise UnsupportedValueError(f"cannot publish {tree.show(path[:12])}: {error}") from None
        self.packed: bytes = self._out.bytes()

    def _write(self, value: Any, depth: int, holds_data: bool) -> None:
        """Inside keys and sets only small values can stand."""
        kind = type(value)
        node: Any
        if (
            kind in PLAIN
            or (kind is int and -(2**63) <= value < 2**64)
            or (kind is bytes and (not holds_data or len(value) <= _MAX_INLINE_BYTES))
        ):
            node = value
        elif kind in slots.ENCODERS:
            if not holds_data:
                raise Unsupported("a tensor is used as a key or is in a set. Publish a state_dict(), keyed by name.")
            node = slots.ENCODERS[kind](value, self.blobs)
            if node[0] != "tensor":
                self.unusual.append(node)
        elif kind in ATOM_ENCODERS:
            tag, fields = ATOM_ENCODERS[kind]
            self.unusual.append(node := (tag, *fields(value)))
        elif isinstance(value, np.generic) and kind is value.dtype.type:
            node = ("scalar", encode_numpy_dtype(value.dtype), value.tobytes()[: value.dtype.itemsize])
            self.unusual.append(node)
        else:
            return self._write_container(value, depth, holds_data)
        self._out.pack(node)

    def _write_container(self, value: Any, depth: int, holds_data: bool) -> None:
        kind, out = type(value), self._out
        if depth >= MAX_DEPTH:
            raise Unsupported(f"it nests more than {MAX_DEPTH} levels deep, or contains itself. Flatten it.")
        if (tag := MAPPINGS.get(kind) or SEQUENCES.get(kind) or SETS.get(kind)) is None:
            raise Unsupported(_refusal(value))
        keyed = kind in MAPPINGS
        count = 1 + 2 * len(value) if keyed else len(value)
        self.containers += 1
        self.values += count
        out.pack_array_header(1 + count)
        out.pack(tag)
        if kind in SETS:  # sorted, so that equal states get equal versions
            value, holds_data = sorted(value, key=lambda item: self._sort_key(item, depth + 1)), False
        elif keyed:
            self._write(getattr(value, "_metadata", None), depth + 1, False)
        for key, item in tree.children(value):
            try:
                if keyed and type(key) is str:
                    out.pack(key)
                elif keyed:
                    self._write(key, depth + 1, False)
                self._write(item, depth + 1, holds_data)
            except Unsupported as error:
                if kind not in SETS:
                    error.path.append("<tensor>" if _is_tensor(key) else key)
                raise
            count -= 1 + keyed
        if count != keyed:
            raise RuntimeError("a list changed size while it was published")

    def _sort_key(self, item: object, depth: int) -> bytes:
        out, self._out = self._out, new_packer()
        try:
            self._write(item, depth, False)
            packed: bytes = self._out.bytes()
            return packed
        finally:
            self._out = out


def _is_tensor(value: object) -> bool:
    return bool((torch := _torch.in_use()) and isinstance(value, torch.Tensor))


def _refusal(value: object) -> str:
    if hasattr(value, "state_dict"):
        remedy = "Publish its state_dict()"
    elif _is_tensor(value):
        remedy = "Convert it to a plain torch.Tensor"
    else:
        remedy = "Convert it to plain dicts, lists, numbers, strings, arrays and tensors, or leave it out"
    return f"a {type(value).__module__}.{type(value).__qualname__} cannot travel without pickle. {remedy}."
