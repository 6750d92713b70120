"""One safetensors file: a length, a JSON header, then each tensor's bytes.

Reading is the `safetensors` library's job. Writing is done here, because the library refuses tied tensors,
cannot keep a file's own header, and in older releases copies the whole state first.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import safetensors
import torch

from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.layout import invalid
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


def read(path: Path) -> tuple[dict[str, torch.Tensor], bytes]:
    """The file's tensors, mapped rather than loaded, and its header."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{printable(path)} is cut short, damaged or not a safetensors file ({printable(error)}). "
            "Download or save it again."
        ) from None
    with path.open("rb") as raw:
        (length,) = _LENGTH.unpack(raw.read(_LENGTH.size))
        return tensors, raw.read(length)


def obstacle(state: object) -> str | None:
    """Why a safetensors file cannot hold this state, if it cannot."""
    if not isinstance(state, Mapping):
        return f"it is a {type(state).__name__}"
    for name, value in state.items():
        if not isinstance(name, str) or name == _METADATA:
            return f"it has the key {printable(repr(name))}"
        if not isinstance(value, torch.Tensor):
            return f"'{printable(name)}' is of type {type(value).__name__}"
        if value.layout != torch.strided:
            return f"'{printable(name)}' is sparse"
        if _dtype_name(value) is None:
            return f"'{printable(name)}' has the dtype {value.dtype}"
    return None


def metadata(header: bytes) -> dict[str, str]:
    return _parse(header).get(_METADATA) or {}


def write(file: BinaryIO, tensors: Mapping[str, torch.Tensor], header: bytes | None = None) -> None:
    """Stream the tensors out, under a new header or under a peer's, which must describe exactly them."""
    if header is None:
        # Widest first, which leaves every tensor aligned.
        names = sorted(tensors, key=lambda name: -tensors[name].element_size())
        header = json.dumps(_entries(tensors, names), separators=(",", ":")).encode()
        header += b" " * (-len(header) % _ALIGNMENT)
    else:
        names = _order_in(header, tensors)
    file.write(_LENGTH.pack(len(header)) + header)
    for name in names:
        if tensors[name].numel():
            file.write(tensors[name].detach().reshape(-1).view(torch.uint8).numpy().data)


def _dtype_name(tensor: torch.Tensor) -> str | None:
    return _DTYPES.get(str(tensor.dtype).removeprefix("torch."))


def _entries(tensors: Mapping[str, torch.Tensor], names: Iterable[str]) -> dict[str, Any]:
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


def _order_in(header: bytes, tensors: Mapping[str, torch.Tensor]) -> list[str]:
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
