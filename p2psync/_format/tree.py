"""A nested state as plain msgpack values, and back.

Values that hold data (tensors, arrays, long bytes) are taken out as *blobs* and come back as `Slot`s. A
decoded tree with slots in it is a *skeleton*: it can be compared and pruned before any data has moved.
"""

from __future__ import annotations

import fnmatch
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from p2psync._errors import UnsupportedValueError
from p2psync._format import slots
from p2psync._format.dtypes import DTYPE_NAMES, DTYPES, Unsupported, decode_numpy_dtype, encode_numpy_dtype
from p2psync._format.slots import BlobSpec, BlobTable, Slot
from p2psync._packing import pack
from p2psync._text import printable

Path = tuple[Any, ...]

# Real states nest about 6 deep. msgpack stops at 511 levels, and each of ours takes one.
MAX_DEPTH = 100
# Longer bytes travel in chunks, where they can be resumed, and not in the manifest.
_MAX_INLINE_BYTES = 4096

_PLAIN = frozenset({type(None), bool, float, str})
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered", Counter: "counter"}
_SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple"}
_SETS: dict[type, str] = {set: "set", frozenset: "frozenset"}
_CONTAINERS = {tag: kind for kind, tag in (_MAPPINGS | _SEQUENCES | _SETS).items()}

# For each small value: its tag, its fields, and how to rebuild it from them.
_ATOMS: tuple[tuple[type, str, Callable[[Any], tuple[Any, ...]], Callable[..., Any]], ...] = (
    (
        int,
        "int",
        lambda value: (value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True),),
        lambda data: int.from_bytes(data, "big", signed=True),
    ),
    (complex, "complex", lambda value: (value.real, value.imag), complex),
    (torch.dtype, "dtype", lambda value: (DTYPE_NAMES[value],), DTYPES.__getitem__),
    (torch.device, "device", lambda value: (str(value),), lambda text: torch.device(str(text))),
    (torch.Size, "size", tuple, lambda *dims: torch.Size(dims)),
)
_ATOM_ENCODERS = {kind: (tag, fields) for kind, tag, fields, _ in _ATOMS}
_ATOM_DECODERS = {tag: build for _, tag, _, build in _ATOMS}


def dotted(path: Path) -> str:
    """A path as `include` patterns see it: `optimizer.state.0.exp_avg`."""
    return ".".join(map(str, path))


def show(path: Path) -> str:
    return printable(dotted(path)) if path else "the state itself"


def encode(state: object) -> tuple[object, list[torch.Tensor]]:
    """The tree as msgpack values, and the tensors that hold its blobs. These still alias the state."""
    blobs = BlobTable()
    try:
        return _encode(state, blobs, 0), blobs.tensors
    except Unsupported as error:
        path = tuple(reversed(error.path))
        raise UnsupportedValueError(f"cannot publish {show(path[:12])}: {error}") from None


def _encode(value: Any, blobs: BlobTable | None, depth: int) -> object:
    """`blobs` is None inside keys and sets, where only small values can stand."""
    kind = type(value)
    if kind in _PLAIN or (kind is int and -(2**63) <= value < 2**64):
        return value
    if kind is bytes and (blobs is None or len(value) <= _MAX_INLINE_BYTES):
        return value
    if kind in slots.ENCODERS:
        if blobs is None:
            raise Unsupported("a tensor is used as a key or is in a set. Publish a state_dict(), keyed by name.")
        return slots.ENCODERS[kind](value, blobs)
    if kind in _ATOM_ENCODERS:
        tag, fields = _ATOM_ENCODERS[kind]
        return (tag, *fields(value))
    if isinstance(value, np.generic) and kind is value.dtype.type:
        return ("scalar", encode_numpy_dtype(value.dtype), value.tobytes()[: value.dtype.itemsize])
    if depth >= MAX_DEPTH:
        raise Unsupported(f"it nests more than {MAX_DEPTH} levels deep, or contains itself. Flatten it.")
    if kind in _SETS:  # sorted, so that equal states get equal versions
        return (_SETS[kind], *sorted((_encode(item, None, depth + 1) for item in value), key=pack))
    if kind in _MAPPINGS:
        metadata = getattr(value, "_metadata", None)
        node: list[object] = [_MAPPINGS[kind], _encode(metadata, None, depth + 1)]
    elif kind in _SEQUENCES:
        node = [_SEQUENCES[kind]]
    else:
        raise Unsupported(_refusal(value))
    keyed = kind in _MAPPINGS
    for key, item in children(value):
        try:
            if keyed:
                node.append(key if type(key) is str else _encode(key, None, depth + 1))
            node.append(_encode(item, blobs, depth + 1))
        except Unsupported as error:
            error.path.append("<tensor>" if isinstance(key, torch.Tensor) else key)
            raise
    return node


def _refusal(value: object) -> str:
    if hasattr(value, "state_dict"):
        remedy = "Publish its state_dict()"
    elif isinstance(value, torch.Tensor):
        remedy = "Convert it to a plain torch.Tensor"
    else:
        remedy = "Convert it to plain dicts, lists, numbers, strings, arrays and tensors, or leave it out"
    return f"a {type(value).__module__}.{type(value).__qualname__} cannot travel without pickle. {remedy}."


def decode(tree: object, blobs: Sequence[BlobSpec]) -> Any:
    """The skeleton of an untrusted tree. What is wrong with it surfaces as any built-in exception."""
    known: dict[object, Slot] = {}  # equal nodes share a slot, which keeps tied tensors tied

    def visit(node: Any, depth: int, holds_data: bool) -> Any:
        if type(node) is not tuple:
            if type(node) not in _PLAIN and type(node) not in (int, bytes):
                raise ValueError(f"a bare {type(node).__name__}")
            return node
        tag = node[0]
        if holds_data and tag in slots.DECODERS:
            if node not in known:
                known[node] = slots.DECODERS[tag](blobs, *node[1:])
            return known[node]
        if tag in _ATOM_DECODERS:
            return _ATOM_DECODERS[tag](*node[1:])
        if tag == "scalar":
            _, dtype, data = node
            return np.ndarray((), decode_numpy_dtype(dtype), buffer=memoryview(data))[()]
        if depth >= MAX_DEPTH:
            raise ValueError(f"more than {MAX_DEPTH} levels of nesting")
        if tag not in _CONTAINERS:
            raise ValueError(f"the unknown kind of value '{printable(tag, 40)}'")
        kind = _CONTAINERS[tag]
        if kind not in _MAPPINGS:
            return kind([visit(item, depth + 1, holds_data and kind not in _SETS) for item in node[1:]])
        mapping = kind()
        for key, item in zip(node[2::2], node[3::2], strict=True):
            mapping[visit(key, depth + 1, False)] = visit(item, depth + 1, holds_data)
        if node[1] is not None:
            mapping._metadata = visit(node[1], depth + 1, False)
        return mapping

    skeleton = visit(tree, 0, True)
    slots.check_copies(known.values(), blobs)
    return skeleton


def is_container(value: object) -> bool:
    return type(value) in _SEQUENCES or isinstance(value, Mapping)


def children(container: Any) -> Iterator[tuple[Any, Any]]:
    return enumerate(container) if type(container) in _SEQUENCES else iter(container.items())


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if not is_container(tree):
        yield path, tree
        return
    for key, item in children(tree):
        yield from leaves(item, (*path, key))


def like(container: Any, items: list[tuple[Any, Any]]) -> Any:
    if type(container) in _SEQUENCES:
        return type(container)(item for _, item in items)
    rebuilt: Any = (type(container) if type(container) in _MAPPINGS else dict)(dict(items))
    if type(container) in _MAPPINGS and hasattr(container, "_metadata"):
        rebuilt._metadata = container._metadata
    return rebuilt


def map_leaves(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of the containers, with each leaf replaced by what `change` makes of it."""
    if not is_container(tree):
        return change(path, tree)
    return like(tree, [(key, map_leaves(item, change, (*path, key))) for key, item in children(tree)])


NOTHING = object()


def prune(tree: Any, patterns: Sequence[str], path: Path = ()) -> Any:
    """What the patterns match, with all beneath it and the containers around it, or else `NOTHING`.

    In a list or tuple the other items become None, so that the indices stay.
    """
    if any(dotted(path) == pattern or fnmatch.fnmatchcase(dotted(path), pattern) for pattern in patterns):
        return tree
    if not is_container(tree):
        return NOTHING
    items = [(key, prune(item, patterns, (*path, key))) for key, item in children(tree)]
    kept = [(key, item) for key, item in items if item is not NOTHING]
    if not kept:
        return NOTHING
    if type(tree) in _SEQUENCES:
        kept = [(key, None if item is NOTHING else item) for key, item in items]
    return like(tree, kept)


def nested(by_path: Mapping[Path, Any]) -> Any:
    """Dicts that have these values at these paths."""
    root: dict[Any, Any] = {}
    for path, value in by_path.items():
        parent = root
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        if not path:
            return value
        parent[path[-1]] = value
    return root


def subtree(tree: Any, path: Path) -> Any:
    """None if there is nothing at that path."""
    for key in path:
        tree = dict(children(tree)).get(key) if is_container(tree) else None
    return tree
