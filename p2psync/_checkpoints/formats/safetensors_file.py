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

from p2psync._checkpoints.formats.stored import Stored
from p2psync._format.dtypes import BY_NAME
from p2psync._format.slots import Slot, is_shape
from p2psync._store.files.held import HeldFile
from p2psync._text import printable

_LENGTH = struct.Struct("<Q")
_METADATA = "__metadata__"
_ALIGNMENT = 8  # of the data, so that a reader can map the widest dtype in place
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
_BY_CODE = {code: name for name, code in _DTYPES.items()}
_MAX_HEADER_BYTES = 100_000_000  # as in the library
_JSON_SPACE = b" \t\n\r"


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


def read(file: HeldFile) -> tuple[bytes, dict[str, Stored] | None]:
    """Its header and its tensors, or None for those if torch lacks one of the dtypes. Raises `ValueError`."""
    header, spans = read_header(file.reader(), file.size)
    entries, tensors = json.loads(header.decode()), {}
    try:
        for name, span in sorted(spans.items()):
            code, shape = entries[name]["dtype"], list(entries[name]["shape"])
            if (dtype := _BY_CODE.get(code)) is None:
                return header, None
            if code == "F4" and shape:
                shape[-1] //= 2
            if not is_shape(tuple(shape)) or math.prod(shape) * BY_NAME[dtype].itemsize != len(span):
                raise ValueError(f"'{name}' has the wrong size")
            tensors[name] = Stored(name, dtype, tuple(shape), span)
    except (KeyError, TypeError):
        raise ValueError("its header is invalid") from None
    return header, tensors


def metadata(header: bytes) -> list[str]:
    """The keys, in a header that `read_header` has passed."""
    found = json.loads(header.decode()).get(_METADATA)
    return list(found) if isinstance(found, dict) else []


def obstacle(skeleton: object) -> str | None:
    """Why a safetensors file cannot hold this state, if it cannot."""
    if not isinstance(skeleton, Mapping):
        return "it is a single value" if isinstance(skeleton, Slot) else f"it is a {type(skeleton).__name__}"
    for name, value in skeleton.items():
        if not isinstance(name, str) or name == _METADATA:
            return f"it has the key {printable(repr(name))}"
        if not isinstance(value, Slot):
            return f"'{printable(name)}' is of type {type(value).__name__}"
        if (kind := value.kind) != "tensor":
            return f"'{printable(name)}' is {'sparse' if kind.startswith('sparse') else f'of the kind {kind}'}"
        if str(value.dtype) not in _DTYPES:
            return f"'{printable(name)}' has the dtype {value.dtype}"
    return None


def lay_out(tensors: Mapping[str, Slot]) -> tuple[bytes, dict[str, int], int]:
    """What a file begins with, each tensor's offset, and its size."""
    # Widest first, which leaves every tensor aligned. Older releases of transformers insist on the format.
    names = sorted(tensors, key=lambda name: -BY_NAME[str(tensors[name].dtype)].itemsize)
    header = json.dumps({_METADATA: {"format": "pt"}, **_entries(tensors, names)}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    head = _LENGTH.pack(len(header)) + header
    *offsets, size = itertools.accumulate((tensors[name].nbytes for name in names), initial=len(head))
    return head, dict(zip(names, offsets, strict=True)), size


def _entries(tensors: Mapping[str, Slot], names: Iterable[str]) -> dict[str, Any]:
    entries, offset = {}, 0
    for name in names:
        tensor = tensors[name]
        dtype, shape = _DTYPES[str(tensor.dtype)], list(tensor.shape)
        if dtype == "F4" and shape:
            shape[-1] *= 2  # torch counts pairs
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    return entries
