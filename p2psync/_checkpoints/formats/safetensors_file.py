"""One safetensors file: a length, a JSON header, then each tensor's bytes.

Only headers are read and made here. The tensors' bytes go from file to file, so their offsets are needed, and
the `safetensors` library does not give those.
"""

from __future__ import annotations

import itertools
import json
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import torch

from p2psync._checkpoints.layout import invalid
from p2psync._format.slots import Slot
from p2psync._format.torch_dtypes import DTYPES
from p2psync._format.torch_values import signature
from p2psync._text import printable

_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_ALIGNMENT = 8  # of the data, so that a reader can map the widest dtype in place
# By name, because older releases of torch lack some of them.
_DTYPES = {
    "bool": "BOOL",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
}
_BY_CODE = {code: DTYPES[name] for name, code in _DTYPES.items() if name in DTYPES}
_MAX_HEADER_BYTES = 100_000_000  # as in the library
_JSON_SPACE = b" \t\n\r"

Dense = torch.Tensor | Slot


def looks_like_one(head: bytes) -> bool:
    begins = len(head) > _LENGTH.size and head[_LENGTH.size :].lstrip(_JSON_SPACE)[:1] in (b"{", b"")
    return begins and _LENGTH.unpack_from(head)[0] <= _MAX_HEADER_BYTES


def read_header(file: BinaryIO, size: int) -> tuple[bytes, dict[str, range]]:
    """The header of a file of this size, and where each tensor lies. Raises `ValueError` unless they fill it."""
    file.seek(0)
    if not looks_like_one(head := file.read(_LENGTH.size + 1)):
        raise ValueError("it has no header")
    header = head[-1:] + file.read(max(0, _LENGTH.unpack_from(head)[0] - 1))
    end = start = _LENGTH.size + len(header)
    try:
        entries = json.loads(header.decode())
        entries.pop(_METADATA, None)
        spans = {name: range(*(start + at for at in entry["data_offsets"])) for name, entry in entries.items()}
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        raise ValueError("its header is invalid") from None
    for span in sorted(spans.values(), key=lambda span: (span.start, span.stop)):
        if span.start != end or span.stop < end:
            raise ValueError("its tensors overlap or leave gaps")
        end = span.stop
    if end != size:
        raise ValueError(f"it has {size:,} bytes, and its header calls for {end:,}")
    return header, spans


def lay_over(view: memoryview, header: bytes, spans: Mapping[str, range]) -> dict[str, torch.Tensor] | None:
    """The tensors, of which no byte is read. None if torch lacks one of the dtypes. Raises `ValueError`."""
    entries, tensors = json.loads(header.decode()), {}
    try:
        for name, span in sorted(spans.items()):
            code, shape = entries[name]["dtype"], list(entries[name]["shape"])
            if (dtype := _BY_CODE.get(code)) is None:
                return None
            if code == "F4" and shape:
                shape[-1] //= 2
            if math.prod(shape) * dtype.itemsize != len(span):
                raise ValueError(f"'{name}' has the wrong size")
            flat = torch.frombuffer(view[span.start : span.stop], dtype=dtype) if span else torch.empty(0, dtype=dtype)
            tensors[name] = flat.view(shape)
    except (KeyError, TypeError, RuntimeError):
        raise ValueError("its header is invalid") from None
    return tensors


def obstacle(state: object) -> str | None:
    """Why a safetensors file cannot hold this state or skeleton, if it cannot."""
    if not isinstance(state, Mapping):
        return "it is a single value" if isinstance(state, Dense) else f"it is a {type(state).__name__}"
    for name, value in state.items():
        if not isinstance(name, str) or name == _METADATA:
            return f"it has the key {printable(repr(name))}"
        if not isinstance(value, Dense):
            return f"'{printable(name)}' is of type {type(value).__name__}"
        if (kind := value.kind if isinstance(value, Slot) else signature(value)[0]) != "tensor":
            return f"'{printable(name)}' is {'sparse' if kind.startswith('sparse') else f'of the kind {kind}'}"
        if _dtype_name(value) is None:
            return f"'{printable(name)}' has the dtype {value.dtype}"
    return None


def metadata(header: bytes) -> dict[str, str]:
    return _parse(header).get(_METADATA) or {}


def lay_out(tensors: Mapping[str, Dense], header: bytes | None = None) -> tuple[bytes, dict[str, int], int]:
    """What a file begins with, each tensor's offset, and its size. A peer's header must describe exactly these."""
    if header is None:
        # Widest first, which leaves every tensor aligned. Older releases of transformers insist on the format.
        names = sorted(tensors, key=lambda name: -_itemsize(tensors[name]))
        header = json.dumps({_METADATA: {"format": "pt"}, **_entries(tensors, names)}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % _ALIGNMENT)
    else:
        names = _order_in(header, tensors)
    head = _LENGTH.pack(len(header)) + header
    *offsets, size = itertools.accumulate((tensors[name].nbytes for name in names), initial=len(head))
    return head, dict(zip(names, offsets, strict=True)), size


def _itemsize(tensor: Dense) -> int:
    return tensor.dtype.itemsize


def _dtype_name(tensor: Dense) -> str | None:
    return _DTYPES.get(str(tensor.dtype).removeprefix("torch."))


def _entries(tensors: Mapping[str, Dense], names: Iterable[str]) -> dict[str, Any]:
    entries, offset = {}, 0
    for name in names:
        tensor = tensors[name]
        dtype, shape = _dtype_name(tensor), list(tensor.shape)
        if dtype == "F4" and shape:
            shape[-1] *= 2  # torch counts pairs
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    return entries


def _parse(header: bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(header.decode())
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict) or not isinstance(parsed.get(_METADATA) or {}, dict):
        raise invalid("a safetensors header is malformed")
    return parsed


def _order_in(header: bytes, tensors: Mapping[str, Dense]) -> list[str]:
    claimed = _parse(header)
    claimed.pop(_METADATA, None)
    try:
        names = sorted(claimed, key=lambda name: claimed[name]["data_offsets"])
        matches = claimed.keys() == tensors.keys() and all(
            claimed[name][field] == value
            for name, entry in _entries(tensors, names).items()
            for field, value in entry.items()
        )
    except (KeyError, TypeError):
        matches = False
    if not matches:
        raise invalid("a safetensors header does not match its tensors")
    return names
