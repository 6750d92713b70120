"""The containers and small values that a tree may hold, and their tags."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

# Real states nest about 6 deep. msgpack stops at 511 levels, and each of ours takes one.
MAX_DEPTH = 100

PLAIN = frozenset({type(None), bool, float, str})
MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}
SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple"}
SETS: dict[type, str] = {set: "set", frozenset: "frozenset"}
CONTAINERS = {tag: kind for kind, tag in (MAPPINGS | SEQUENCES | SETS).items()}

# For each small value: its tag, its fields, and how to rebuild it from them. `torch_values` adds torch's.
ATOM_ENCODERS: dict[type, tuple[str, Callable[[Any], tuple[Any, ...]]]] = {
    int: ("int", lambda value: (value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True),)),
    complex: ("complex", lambda value: (value.real, value.imag)),
}
ATOM_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda data: int.from_bytes(memoryview(data), "big", signed=True),
    "complex": complex,
}
TORCH_TAGS = frozenset({"dtype", "device", "size", "sparse", "quantized"})
"""Not even a skeleton can have these without torch."""
