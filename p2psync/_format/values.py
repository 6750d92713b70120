"""The containers and small values that a tree may hold, and their tags."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from p2psync._format.dtypes import DTYPE_NAMES, DTYPES

# Real states nest about 6 deep. msgpack stops at 511 levels, and each of ours takes one.
MAX_DEPTH = 100

PLAIN = frozenset({type(None), bool, float, str})
MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple"}
SETS: dict[type, str] = {set: "set", frozenset: "frozenset"}
CONTAINERS = {tag: kind for kind, tag in (MAPPINGS | SEQUENCES | SETS).items()}

# For each small value: its tag, its fields, and how to rebuild it from them.
_ATOMS: tuple[tuple[type, str, Callable[[Any], tuple[Any, ...]], Callable[..., Any]], ...] = (
    (
        int,
        "int",
        lambda value: (value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True),),
        lambda data: int.from_bytes(memoryview(data), "big", signed=True),
    ),
    (complex, "complex", lambda value: (value.real, value.imag), complex),
    (torch.dtype, "dtype", lambda value: (DTYPE_NAMES[value],), DTYPES.__getitem__),
    (torch.device, "device", lambda value: (str(value),), lambda text: torch.device(str(text))),
    (torch.Size, "size", tuple, lambda *dims: torch.Size(dims)),
)
ATOM_ENCODERS = {kind: (tag, fields) for kind, tag, fields, _ in _ATOMS}
ATOM_DECODERS = {tag: build for _, tag, _, build in _ATOMS}
