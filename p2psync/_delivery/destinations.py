"""What `fetch` does with a version: make a new state of it, or write it `into` the caller's tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from p2psync._delivery import tensors
from p2psync._delivery.fit import is_dense, why_unwritable
from p2psync._delivery.mismatch import ADVICE, included, invalid, mismatch
from p2psync._delivery.objects import ModuleEntries
from p2psync._delivery.plan import Create, Loader, Misfit, Overwriting, WritePlan
from p2psync._delivery.shares import mark_shares
from p2psync._delivery.tensors import CPU as CPU
from p2psync._delivery.writes import plan_writes
from p2psync._format import tree
from p2psync._format.slots import Slot, memory_key
from p2psync._format.tree import Path

# What DistributedDataParallel and torch.compile put in front of every name.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_WRITABLE = (torch.Tensor, np.ndarray)


def select(skeleton: Any, include: Sequence[str] | None, *, option: str = "include=", hint: str = "") -> Any:
    """What is asked for, where only whole tensors will do. `option` and `hint` word a pattern that matches nothing."""
    selected = included(mark_shares(skeleton), include, option, hint)
    # Resharding may have left misfits too.
    misfits = [(path, _new(leaf)) for path, leaf in tree.objects(selected) if type(leaf) in (Misfit, tensors.Shard)]
    if misfits:
        raise mismatch([f"{tree.show(path)} {misfit.reason}" for path, misfit in misfits], misfits[0][1].advice)
    return selected


def _new(leaf: Any) -> Any:
    """A shard cannot become a new tensor, which nothing shards alike."""
    return tensors.create(leaf, CPU, None) if isinstance(leaf, tensors.Shard) else leaf


class NewState:
    """Delivers a state as new values on one device."""

    def __init__(self, device: torch.device, include: Sequence[str] | None, earlier: object = None) -> None:
        """`earlier` is a state from an earlier fetch, whose tensors may spare the link some work."""
        self._device = device
        self._earlier = earlier
        self._include = include

    def plan(self, skeleton: Any) -> WritePlan:
        wanted = select(skeleton, self._include)
        earlier = {path: leaf for path, leaf in tree.objects(self._earlier) if isinstance(leaf, torch.Tensor)}
        slots = tree.objects(wanted) if earlier else ()
        similar = [(earlier[path], slot) for path, slot in slots if isinstance(slot, Slot) and path in earlier]
        if self._device != CPU:
            wanted = tree.map_objects(wanted, lambda _, s: Create(s, self._device) if isinstance(s, Slot) else s)
        return plan_writes(wanted, similar=similar)


class InPlace(Overwriting):
    """The target is a module, or a tree of tensors, arrays and modules. Its other leaves are left alone."""

    def __init__(self, target: object, include: Sequence[str] | None = None) -> None:
        self._include = include
        self._modules: dict[Path, ModuleEntries] = {}
        expanded = tree.map_objects(target, self._expand)
        if not any(isinstance(leaf, _WRITABLE) for _, leaf in tree.objects(expanded)):
            raise TypeError(
                f"into= takes a module or a tree of tensors, and this {type(target).__name__} holds none. "
                "For an optimizer, fetch its state and call load_state_dict(), or use TrainingSync."
            )
        if include is not None:
            expanded = tree.prune(expanded, include)
        self._targets: dict[Path, Any] = {
            path: leaf for path, leaf in tree.objects(expanded) if isinstance(leaf, _WRITABLE)
        }

    def _expand(self, path: Path, leaf: object) -> object:
        if not isinstance(leaf, Module):
            return leaf
        entries = ModuleEntries(leaf)
        if entries.derived:
            self._modules[path] = entries
        return {key: value for key, value in entries.state.items() if key not in entries.derived}

    def _load(self, path: Path, state: Any, undo: contextlib.ExitStack) -> None:
        module, theirs = self._modules[path], tree.subtree(state, path) or {}
        if entries := {key: theirs[key] for key in module.derived if key in theirs}:
            module.load(entries, undo)

    def plan(self, skeleton: Any) -> WritePlan:
        selected, targets = included(mark_shares(skeleton), self._include), self._targets
        derived = {(*path, key) for path, entries in self._modules.items() for key in entries.derived}
        if any(map(tensors.is_wrapper, targets.values())):
            with invalid("tensor subclass"):
                selected = tensors.recognise(selected, lambda _: None)
        theirs: dict[Path, None] = {}

        def place(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, Misfit):
                theirs[path] = None
            if not (_is_array(leaf) or isinstance(leaf, tensors.Wrapper | tensors.Shard)):
                return leaf
            if derived and any(path[:length] in derived for length in range(len(path) + 1)):
                return _new(leaf)
            theirs[path] = None
            return tensors.overwrite(leaf, targets[path]) if path in targets else _new(leaf)

        wanted = tree.map_objects(selected, place)
        only_theirs = [path for path in theirs if path not in targets]
        only_ours = [path for path in derived if self._lacks(selected, path)] + self._left_out(theirs)
        sides = itertools.zip_longest(
            (f"{tree.show(path)} is only at the peer" for path in only_theirs),
            (f"{tree.show(path)} is only in the target" for path in only_ours),
        )
        return plan_writes(
            wanted,
            loads=[Loader(tree.dotted(at) or "the target", functools.partial(self._load, at)) for at in self._modules],
            differences=[difference for pair in sides for difference in pair if difference],
            advice=_advice(only_theirs, only_ours),
        )

    def _lacks(self, skeleton: Any, path: Path) -> bool:
        owner = tree.subtree(skeleton, path[:-1])
        return self._include is None and not (isinstance(owner, dict) and path[-1] in owner)

    def _left_out(self, theirs: dict[Path, None]) -> list[Path]:
        """A checkpoint may name only one of two tensors that are tied in the target."""
        others = {path: target for path, target in self._targets.items() if path not in theirs}
        if not others:
            return []
        written = {_identity(self._targets[path]) for path in theirs if path in self._targets}
        return [path for path, target in others.items() if _identity(target) not in written]


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, Slot) and leaf.kind != "bytes"


def _identity(target: Any) -> object:
    return memory_key(target) if is_dense(target) and not why_unwritable(target) else id(target)


def _advice(only_theirs: Iterable[Path], only_ours: Iterable[Path]) -> str:
    theirs, ours = set(map(tree.dotted, only_theirs)), set(map(tree.dotted, only_ours))
    for prefix in ("".join(_WRAPPER_PREFIXES), "".join(reversed(_WRAPPER_PREFIXES)), *_WRAPPER_PREFIXES):
        if ours & {name.replace(prefix, "", 1) for name in theirs}:
            return f"The peer's names have the prefix '{prefix}': have it publish model.{prefix}state_dict()."
        if theirs & {name.replace(prefix, "", 1) for name in ours}:
            return f"The target's names have the prefix '{prefix}': pass into=model.{prefix[:-1]}."
    for name in sorted(theirs):
        top, _, rest = name.partition(".")
        if rest in ours:
            top = tree.show((top,))
            return f"The peer has these under '{top}': pass into={{'{top}': target}}, include='{top}'."
    return ADVICE
