"""Delivering a state into tensors that the caller already has: all of it, or none."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import Module, Parameter

from p2psync._delivery.delivery import Plan, Received, blobs_in, select
from p2psync._errors import StateMismatchError
from p2psync._format import tree
from p2psync._format.slots import Slot, memory_key, signature
from p2psync._format.tree import Path

# What DistributedDataParallel and torch.compile put in front of every name.
WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_DIFFERENCES_SHOWN = 12


def mismatch(differences: Sequence[str], advice: str = "") -> StateMismatchError:
    lines = [f"  - {difference}" for difference in differences[:_DIFFERENCES_SHOWN]]
    if len(differences) > len(lines):
        lines.append(f"  - and {len(differences) - len(lines):,} more")
    advice = advice or "Build the target as the peer built its own, or fetch only the part that fits with include=."
    return StateMismatchError("\n".join(["the peer has a state that does not fit the target:", *lines, advice]))


def describe(kind: str, dtype: object, shape: tuple[int, ...]) -> str:
    return f"a {str(dtype).removeprefix('torch.')} {kind} of shape {list(shape)}"


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


def _why_unwritable(value: torch.Tensor | np.ndarray[Any, Any]) -> str | None:
    if isinstance(value, np.ndarray):
        return None if value.flags.writeable else "is read-only"
    if type(value) not in (torch.Tensor, Parameter):
        return f"is a {type(value).__name__}, not a plain tensor"
    if value.is_meta:
        return "is on the meta device (call to_empty() first)"
    if _is_dense(value) and not value.is_contiguous():
        reach = 0
        for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
            if size > 1 and stride <= reach:
                return "is expanded, so its elements share memory (clone it first)"
            reach += stride * (size - 1)
    return None


def _advice(only_theirs: Iterable[Path], only_ours: Iterable[Path]) -> str:
    theirs, ours = set(map(tree.dotted, only_theirs)), set(map(tree.dotted, only_ours))
    for prefix in ("".join(WRAPPER_PREFIXES), "".join(reversed(WRAPPER_PREFIXES)), *WRAPPER_PREFIXES):
        if ours & {name.replace(prefix, "", 1) for name in theirs}:
            return f"The peer's names have the prefix '{prefix}': have it publish model.{prefix}state_dict()."
        if theirs & {name.replace(prefix, "", 1) for name in ours}:
            return f"The target's names have the prefix '{prefix}': pass into=model.{prefix[:-1]}."
    for name in sorted(theirs):
        top, _, rest = name.partition(".")
        if rest in ours:
            top = tree.show((top,))
            return f"The peer has these under '{top}': pass into={{'{top}': target}}, include='{top}'."
    return ""


class _DerivedEntries:
    """The entries of a module's state_dict that are made on request, so that writing to them does nothing.

    Extra state is of this kind, and so is what a state_dict hook converts. Only the module can load them.
    """

    def __init__(self, path: Path, module: Module, state: dict[str, Any]) -> None:
        live = list(itertools.chain(module.parameters(), module.buffers()))
        objects = set(map(id, live))
        storages = {t.untyped_storage().data_ptr() for t in live if _is_dense(t) and _why_unwritable(t) is None}
        self.path = path
        self._module = module
        self._state = state
        self.keys = [
            key
            for key, value in state.items()
            if id(value) not in objects and not (_is_dense(value) and value.untyped_storage().data_ptr() in storages)
        ]

    def load(self, values: dict[str, Any]) -> Callable[[], object]:
        """Returns what undoes it."""
        before = copy.deepcopy({key: self._state[key] for key in values})
        try:
            self._load(values)
        except BaseException:
            self._load(before)
            raise
        return lambda: self._load(before)

    def _load(self, values: dict[str, Any]) -> None:
        state = copy.copy(self._state)  # whole, with its `_metadata`: some modules insist on all their keys
        state.update(values)
        self._module.load_state_dict(state, strict=False)


class InPlace:
    """The target is a module, or a tree of tensors, arrays and modules. Its other leaves are left alone."""

    def __init__(self, target: object, include: Sequence[str] | None = None) -> None:
        self._include = include
        self._derived: list[_DerivedEntries] = []
        expanded = tree.map_leaves(target, self._expand)
        if not any(isinstance(leaf, torch.Tensor | np.ndarray) for _, leaf in tree.leaves(expanded)):
            raise TypeError(
                f"into= takes a module or a tree of tensors, and this {type(target).__name__} holds none. "
                "For an optimizer, fetch its state and call load_state_dict(), or use TrainingSync."
            )
        if include is not None:
            expanded = tree.prune(expanded, include)
        self._targets: dict[Path, Any] = {
            path: leaf for path, leaf in tree.leaves(expanded) if isinstance(leaf, torch.Tensor | np.ndarray)
        }

    def _expand(self, path: Path, leaf: object) -> object:
        if not isinstance(leaf, Module):
            return leaf
        state = leaf.state_dict(keep_vars=True)
        derived = _DerivedEntries(path, leaf, state)
        if derived.keys:
            self._derived.append(derived)
        return {key: value for key, value in state.items() if key not in derived.keys}

    def plan(self, skeleton: Any) -> Plan:
        wanted = select(skeleton, self._include)
        derived = {(*entries.path, key) for entries in self._derived for key in entries.keys}
        slots = {
            path: leaf
            for path, leaf in tree.leaves(wanted)
            if isinstance(leaf, Slot)
            and leaf.kind != "bytes"
            and not (derived and any(path[:length] in derived for length in range(len(path) + 1)))
        }
        self._compare(slots, [path for path in derived if self._lacks(wanted, path)])
        dense = [(self._targets[path], slot.blobs[0]) for path, slot in slots.items() if slot.kind == "tensor"]
        gpu = next((tensor.device for tensor, _ in dense if tensor.is_cuda), None)
        return Plan(blobs_in(wanted), lambda received: self._prepare(wanted, slots, received), dense, gpu)

    def _lacks(self, skeleton: Any, path: Path) -> bool:
        owner = tree.subtree(skeleton, path[:-1])
        return self._include is None and not (isinstance(owner, dict) and path[-1] in owner)

    def _compare(self, slots: dict[Path, Slot], lacking: list[Path]) -> None:
        targets = self._targets
        # A checkpoint may name only one of two tensors that are tied in the target.
        written = {memory_key(targets[path]) for path in slots if _is_dense(targets.get(path))}
        only_theirs = [path for path in slots if path not in targets]
        only_ours = lacking + [
            path
            for path, target in targets.items()
            if path not in slots and not (_is_dense(target) and memory_key(target) in written)
        ]
        differences = []
        for path, slot in slots.items():
            if (target := targets.get(path)) is None:
                continue
            if reason := _why_unwritable(target):
                differences.append(f"{tree.show(path)} in the target {reason}")
            elif signature(target) != slot.signature:
                here, there = describe(*signature(target)), describe(*slot.signature)
                differences.append(f"{tree.show(path)} is {there} at the peer, and {here} in the target")
        for theirs, ours in itertools.zip_longest(only_theirs, only_ours):
            if theirs is not None:
                differences.append(f"{tree.show(theirs)} is only at the peer")
            if ours is not None:
                differences.append(f"{tree.show(ours)} is only in the target")
        if differences:
            raise mismatch(differences, _advice(only_theirs, only_ours))

    def _prepare(self, skeleton: Any, slots: dict[Path, Slot], received: Received) -> Callable[[], Any]:
        writes: dict[object, tuple[Path, int]] = {}
        copies: list[tuple[Any, Any]] = []
        for path, slot in slots.items():
            target = self._targets[path]
            if slot.kind == "tensor":
                first, blob = writes.setdefault(memory_key(target), (path, slot.blobs[0]))
                (own,) = slot.blobs
                if blob != own and not np.array_equal(received.bytes_of(blob), received.bytes_of(own)):
                    raise mismatch([f"{tree.show(first)} and {tree.show(path)} are tied here, but differ there"])
                continue
            value = received.value(slot, copy=True)
            if slot.kind.startswith("sparse_") and not value.is_sparse and value._nnz() != target._nnz():
                raise mismatch([f"{tree.show(path)} has {value._nnz()} entries there, and {target._nnz()} here"])
            copies.append((target, value))

        def stand_in(path: Path, leaf: Any) -> Any:
            if path in slots:
                return self._targets[path]
            return received.value(leaf, copy=True) if isinstance(leaf, Slot) else leaf

        state = tree.map_leaves(skeleton, stand_in)

        def commit() -> Any:
            self._load_derived(state)
            received.write((self._targets[path], blob) for path, blob in writes.values())
            for target, value in copies:
                if isinstance(target, np.ndarray):
                    target[...] = value
                else:
                    with torch.inference_mode(target.is_inference()), torch.no_grad():
                        target.copy_(value)
            return state

        return commit

    def _load_derived(self, state: Any) -> None:
        """This runs the modules' own code, so it goes first, and is undone if that code objects."""
        undo = []
        try:
            for entries in self._derived:
                theirs = tree.subtree(state, entries.path) or {}
                if values := {key: theirs[key] for key in entries.keys if key in theirs}:
                    undo.append(entries.load(values))
        except Exception as error:
            for step in reversed(undo):
                step()
            raise StateMismatchError(f"the target refused the peer's extra state: {error}") from error
