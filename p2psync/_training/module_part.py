"""A module's part in a training state, under the names that it has without wrappers."""

from __future__ import annotations

import contextlib
import copy
import itertools
import logging
import operator
from collections import OrderedDict
from typing import Any

from torch import Tensor
from torch.nn import DataParallel, Module, Parameter
from torch.nn.parallel import DistributedDataParallel

from p2psync._delivery import tensors
from p2psync._delivery.fit import is_dense
from p2psync._delivery.objects import ModuleEntries
from p2psync._delivery.plan import Misfit
from p2psync._format import tree
from p2psync._format.slots import REQUIRES_GRAD, Slot, memory_key
from p2psync._training.keeper import Keeper, Kept, detached
from p2psync._training.part import Part
from p2psync._training.strides import Strides

logger = logging.getLogger("p2psync")

# Enough for the statistics of any model's normalisation layers, and copied in half a millisecond.
_COPIED_BUFFER_BYTES = 4 << 20


def _plain_names(module: Module, state: dict[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """Each key and the `_metadata` of a state_dict, without what DDP and torch.compile add at any depth."""
    wrapped = [
        f"{name}.module.".lstrip(".").replace("_orig_mod.", "")
        for name, child in module.named_modules()
        if isinstance(child, DistributedDataParallel | DataParallel)
    ]

    def plain(key: str) -> str:
        key = key.replace("_orig_mod.", "")
        for prefix in reversed(wrapped):
            if key.startswith(prefix):
                key = prefix.removesuffix("module.") + key.removeprefix(prefix)
        return key

    metadata = {plain(f"{name}.").strip("."): value for name, value in getattr(state, "_metadata", {}).items()}
    return {key: plain(key) for key in state}, metadata


def _ties(state: dict[str, Any]) -> dict[str, str]:
    """For each dense tensor, the first name that its memory goes by."""
    first: dict[object, str] = {}
    ties = {}
    for name, value in state.items():
        shard: Any = value.local if isinstance(value, tensors.Shard) else tensors.plain(value)
        if isinstance(shard, Slot) and shard.kind == "tensor" and 0 not in shard.shape:
            ties[name] = first.setdefault(shard.cut if isinstance(shard, tensors.Spread) else shard.blobs, name)
        elif is_dense(shard) and shard.numel():
            ties[name] = first.setdefault(memory_key(shard), name)
    return ties


class _Scan:
    """One call of `state_dict`, which is too slow to repeat on every step."""

    def __init__(self, module: Module) -> None:
        self._entries = entries = ModuleEntries(module)
        self._names, metadata = _plain_names(module, entries.state)
        self.state = OrderedDict((self._names[key], value) for key, value in entries.state.items())
        self.state._metadata = metadata  # type: ignore[attr-defined]
        tables = [table for m in module.modules() for table in (m._modules, m._parameters, m._buffers)]
        self._empty_tables = [table for table in tables if not len(table)]
        self._views = [table.values() for table in tables if len(table)]
        self._members = list(itertools.chain.from_iterable(self._views))
        self.derived = {self._names[key] for key in entries.derived}
        self.constants = {self._names[key] for key in entries.constants}
        self.remade = {self._names[key] for key in entries.others} - self.constants
        """The entries that each call makes anew."""
        # TorchScript's tables give no live views.
        self._lasts = not self.remade and all(isinstance(table, dict) for table in tables)
        lasting = {name: value for name, value in self.state.items() if name not in self.remade}
        fixed = {id(t): t for name, t in lasting.items() if isinstance(t, Parameter) or name in self.constants}
        self.buffers = list({id(tensor): tensor for tensor in lasting.values() if id(tensor) not in fixed}.values())
        self._fixed = {name: tensor for name, tensor in lasting.items() if id(tensor) in fixed}
        self._outside: tuple[set[str], list[Tensor]] | None = None
        self.parameter_names = {id(value): name for name, value in reversed(self.state.items())}

    def parameters_outside(self, base: set[str]) -> list[Tensor]:
        if self._outside is None or self._outside[0] is not base:
            self._outside = base, list({id(t): t for name, t in self._fixed.items() if name not in base}.values())
        return self._outside[1]

    def is_current(self) -> bool:
        if not self._lasts or any(self._empty_tables):
            return False
        members = list(itertools.chain.from_iterable(self._views))
        return len(members) == len(self._members) and all(map(operator.is_, members, self._members))

    def load(self, state: dict[str, Any], undo: contextlib.ExitStack) -> None:
        entries = {key: state[name] for key, name in self._names.items() if name in self.derived and name in state}
        if entries:
            self._lasts = False
            self._entries.load(entries, undo)


class ModelPart(Part):
    """A part that holds parameters."""

    def __init__(self, subject: Module) -> None:
        super().__init__(subject)
        self._keeper = Keeper(_COPIED_BUFFER_BYTES)
        self._base: set[str] = set()
        """What `trainable_only` leaves out: parameters that so far have been frozen, and held by no optimizer."""

    @property
    def has_base(self) -> bool:
        return bool(self._base)

    def parameter_names(self) -> dict[int, str]:
        """By the parameters' ids."""
        raise NotImplementedError

    def count_as_trained(self, held: set[int]) -> None:
        """Take the parameters with these ids out of the base for good. Their turn may be yet to come."""
        raise NotImplementedError

    def strides_in(self, state: Any) -> dict[str, Strides]:
        """Its tensors are overwritten, and keep the joiner's."""
        return {}


class ModulePart(ModelPart):
    def __init__(self, subject: Module, *, trainable_only: bool = False) -> None:
        super().__init__(subject)
        self._trainable_only = trainable_only
        self._scan = _Scan(subject)
        if trainable_only:
            self._base = {name for name, value in self._scan.state.items() if _is_frozen(value)} | self._scan.constants

    def _scanned(self) -> _Scan:
        if not self._scan.is_current():
            self._scan = _Scan(self.subject)
        state = self._scan.state
        if thawed := {name for name in self._base if name not in state or state[name].requires_grad}:
            self._base = self._base - thawed
        return self._scan

    def count_as_trained(self, held: set[int]) -> None:
        scan = self._scanned()
        if names := {name for name in self._base if id(scan.state[name]) in held}:
            # A quantised weight means nothing without the scales that its layer keeps beside it.
            layers = tuple(name[: name.rfind(".") + 1] for name in names if type(scan.state[name]) is not Parameter)
            self._base = self._base - names - {name for name in scan.constants if name.startswith(layers)}
            if not self._base:
                logger.warning(
                    "trainable_only leaves nothing out, as an optimizer holds all the frozen parameters. Give the "
                    "optimizer only those that it is going to train."
                )

    def own(self) -> Any:
        return self._scanned().state

    def parameter_names(self) -> dict[int, str]:
        return self._scan.parameter_names

    def notes(self) -> dict[str, Any]:
        return {"trainable_only": self._trainable_only}

    def keep(self) -> Kept:
        scan = self._scanned()
        made: dict[int, Tensor] = {}
        for name in scan.remade:
            scan.state[name] = detached(scan.state[name], made)
        parameters = scan.parameters_outside(self._base)
        return self._keeper.keep(scan.state, [*scan.buffers, *made.values()], lambda: parameters)

    def finished(self, kept: Any) -> Any:
        return _without(kept, self._base)

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        if "partitions" in notes:
            differences.append("is partitioned only at the peer")
            return {}
        if notes.get("trainable_only") and not self._trainable_only:
            differences.append("comes without its frozen parameters: pass trainable_only=True here too")
            return {}
        # A peer that leaves its base out may still send parameters that it trained once and has frozen since.
        sent = {name for name, leaf in theirs.items() if notes.get("trainable_only") or _is_trainable_slot(leaf)}
        own, wanted = _without(own, self._base - sent), _without(theirs, self._base - sent)
        differences += [f"has {tree.show((name,))} only at the peer" for name in wanted if name not in own]
        differences += [f"has {name} only here" for name in own if name not in wanted]
        derived = self._scan.derived
        live = [name for name in own if name in wanted and name not in derived]
        here, there = _ties({name: own[name] for name in live}), _ties({name: wanted[name] for name in live})
        for name in live:
            if isinstance(wanted[name], Misfit):
                continue
            if not tensors.is_tensor(wanted[name]):
                differences.append(f"has a tensor {name} here, and another kind of value at the peer")
                continue
            if name in here and name in there and here[name] != there[name]:
                other, where = (there[name], "at the peer") if name != there[name] else (here[name], "here")
                differences.append(f"ties {name} to {other} only {where}")
            wanted[name] = tensors.overwrite(wanted[name], own[name])
        for name in derived & wanted.keys():
            wanted[name] = super().plan(own[name], wanted[name], notes, differences)
        return wanted

    def load(self, state: Any, undo: contextlib.ExitStack) -> None:
        self._scan.load(state, undo)
        undo.callback(setattr, self, "_base", self._base)
        self._base = self._base - state.keys()


def _is_frozen(value: object) -> bool:
    return isinstance(value, Parameter) and not value.requires_grad


def _is_trainable_slot(leaf: object) -> bool:
    slot = leaf.local if isinstance(leaf, tensors.Shard) else leaf
    return isinstance(slot, Slot) and bool(slot.flags & REQUIRES_GRAD)


def _without(state: Any, names: set[str]) -> Any:
    rest = copy.copy(state)
    for name in names:
        rest.pop(name, None)
    return rest
