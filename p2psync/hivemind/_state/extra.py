"""`extra_state`: objects with a `state_dict`, such as an EMA, that travel along with a load."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch

from p2psync._delivery.mismatch import describe
from p2psync._delivery.objects import load_undoably
from p2psync._delivery.plan import Create, Load
from p2psync._format import manifest, tree
from p2psync._format.slots import Slot, signature
from p2psync._node.api import Patience, Torn
from p2psync._text import printable

# A training loop that has not come back to its optimizer in twice its usual time is doing something else.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 1.0, 20.0


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Objects = Stateful | Mapping[str, Stateful]
ExtraStateOption = Objects | Callable[[], Objects] | None


def checked_option(option: ExtraStateOption) -> ExtraStateOption:
    """A function is not called yet, since what it returns may not exist before the optimizer is built."""
    if not _is_function(option):
        _by_name(option)
    return option


def _is_function(option: object) -> bool:
    return callable(option) and not isinstance(option, Stateful)


def _by_name(given: Any) -> dict[str, Stateful]:
    objects = {} if given is None else dict(given) if isinstance(given, Mapping) else {"extra_state": given}
    for name, subject in objects.items():
        if not isinstance(name, str) or not isinstance(subject, Stateful) or isinstance(subject, type):
            raise TypeError(
                "extra_state takes an object with state_dict and load_state_dict, a dict of them by name, or a "
                f"function that returns either. {name!r} is a {type(subject).__name__}. Tensors go in extra_tensors"
            )
    return objects


def _versions(state: object) -> list[int]:
    """torch raises these with each change in place."""
    return [t._version for _, t in tree.leaves(state) if isinstance(t, torch.Tensor) and not t.is_inference()]


class ExtraState:
    """The training loop changes these objects whenever it likes, so they are copied while it is in `step`."""

    def __init__(self, option: Any = None) -> None:
        self.objects = _by_name(option() if _is_function(option) else option)
        manifest.draft({"extra_state": self.state()})  # what cannot travel is refused now, and not at each load
        self._lock = threading.RLock()  # an interrupt in a condition's own `with` can leave it held
        self._changed = threading.Condition(self._lock)
        self._resting = False
        self._readers = 0
        self._left_at, self._longest_away = -math.inf, 0.0

    def state(self) -> dict[str, Any]:
        return {name: subject.state_dict() for name, subject in self.objects.items()}

    @contextlib.contextmanager
    def resting(self, resting: bool = True) -> Iterator[None]:
        """In the training thread: the objects do not change during the block, or for once do."""
        self._rest(resting)
        try:
            yield
        finally:
            self._rest(not resting)

    def _rest(self, resting: bool) -> None:
        with self._lock:
            if resting and math.isfinite(self._left_at):
                self._longest_away = max(self._longest_away, time.monotonic() - self._left_at)
            if not resting:
                self._changed.wait_for(lambda: not self._readers)
                self._left_at = time.monotonic()
            self._resting = resting
            self._changed.notify_all()

    @contextlib.contextmanager
    def still(self, patience: Patience) -> Iterator[dict[str, Any]]:
        """The states, which stay as they are during the block. Take every other lock first: training waits for this."""

        def is_still(seconds: float) -> bool:
            with self._lock:
                usual = min(max(2 * self._longest_away, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
                return time.monotonic() > self._left_at + usual or self._changed.wait_for(
                    lambda: self._resting, seconds
                )

        if not self.objects:
            yield {}
            return
        with self._lock:
            self._readers += 1
        try:
            patience.until(is_still, "waiting for its batch to end")
            versions = _versions(state := self.state())
            yield state
            if _versions(state) != versions:  # training was away, and busy with them after all
                raise Torn
        finally:
            with self._lock:
                self._readers -= 1
                self._changed.notify_all()

    def wanted(self, theirs: Mapping[str, Any], differences: list[str]) -> dict[str, Any]:
        """What to make of a peer's skeletons, as leaves of a write plan."""
        differences += [
            f"the extra_state {name!r} is only here: give it to every peer"
            for name in self.objects
            if name not in theirs
        ]
        return {name: self._wanted(name, theirs[name], differences) for name in self.objects if name in theirs}

    def _wanted(self, name: str, theirs: Any, differences: list[str]) -> Any:
        subject = self.objects[name]
        own = {path: leaf for path, leaf in tree.leaves(subject.state_dict()) if isinstance(leaf, torch.Tensor)}
        slots = {path: s for path, s in tree.leaves(theirs) if isinstance(s, Slot) and s.kind not in ("bytes", "array")}
        # Many objects take whatever they are given. One with no tensors yet, like a new optimizer, cannot be compared.
        for path in (own | slots) if own else ():
            where = printable(tree.show((name, *path)))
            if path not in own or path not in slots:
                differences.append(f"{where} is only {'here' if path in own else 'at the peer'}")
            elif slots[path].shape != tuple(own[path].shape):
                there, here = describe(*slots[path].signature), describe(*signature(own[path]))
                differences.append(f"{where} is {there} at the peer, and {here} here")

        def place(path: tree.Path, leaf: Any) -> Any:
            if path not in own or path not in slots:
                return leaf
            # A module copies what it is given. Other objects may keep it, so it must be on their device.
            device = torch.device("cpu") if isinstance(subject, torch.nn.Module) else own[path].device
            return Create(leaf, device, own[path], own[path])

        return tree.map_leaves(theirs, place)

    def loads(self, names: Mapping[str, Any], pick: Callable[[Any], Mapping[str, Any]]) -> list[Load]:
        """`pick` finds what `wanted` has become, in the plan's state."""

        def load(name: str, state: Any, undo: contextlib.ExitStack) -> None:
            subject = self.objects[name]
            load_undoably(subject.state_dict(), subject.load_state_dict, pick(state)[name], undo)

        return [Load(name, functools.partial(load, name)) for name in names]
