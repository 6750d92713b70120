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
from p2psync._delivery.plan import Create, Loader
from p2psync._format import manifest, tree
from p2psync._format.slots import Slot
from p2psync._format.torch_values import signature
from p2psync._node.api import Patience, Torn
from p2psync._staging import Streams
from p2psync._store.live import Verify
from p2psync._text import printable
from p2psync._training.fingerprint import Fingerprinter
from p2psync._training.keeper import Keeper, Kept

# A training loop that has not come back to its optimizer in twice its usual time is doing something else.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 1.0, 20.0
# Weights that were swapped out come back. Looking for that takes at most this share of the time.
_LOOKING_SHARE = 0.02
# Enough for counters. These are copied on every step, and may then change freely.
_COPIED_BYTES = 64 << 10
_IN_A_BATCH = "waiting for its batch to end"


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


class _Mark:
    """The objects' states at a moment when training was known to leave them alone."""

    def __init__(self, kept: Kept, fingerprinter: Fingerprinter) -> None:
        self._kept = kept
        self._fingerprint = fingerprinter.take(kept.watched())
        self._streams = Streams.capture()

    def state(self) -> dict[str, Any]:
        return dict(self._kept.state())

    def changed(self, read: Callable[[torch.Tensor], torch.Tensor] | None = None) -> str | None:
        """The name of a tensor that is not as it was: now, or in the copy that `read` gives."""
        watched = self._kept.watched()
        with contextlib.ExitStack() as stack:
            for device in self._fingerprint.devices:
                stack.enter_context(self._streams.activate(device))
            if (index := self._fingerprint.first_change(watched, read)) is None:
                return None
        return tree.show(next(path for path, leaf in tree.leaves(self.state()) if leaf is watched[index]))


class ExtraState:
    """The training loop changes these objects whenever it likes, except while it is in `step` or in a load.

    So they are copied then. If it stays away, a copy counts only if it matches the fingerprint from when it left.
    """

    def __init__(self, option: Any = None) -> None:
        self.objects = _by_name(option() if _is_function(option) else option)
        manifest.draft({"extra_state": self.state()})  # what cannot travel is refused now, and not at each load
        self._lock = threading.RLock()  # an interrupt in a condition's own `with` can leave it held
        self._changed = threading.Condition(self._lock)
        self._resting = False
        self._readers = 0
        self._left_at, self._longest_away = -math.inf, 0.0
        self._look_again_at, self._obstacle = -math.inf, _IN_A_BATCH
        self._keeper, self._fingerprinter = Keeper(_COPIED_BYTES), Fingerprinter()
        # Nothing is copied yet: a checkpoint may be restored before the first step, and must not be served as before.
        self._mark = _Mark(Keeper(0).keep_copy(self.state()), self._fingerprinter)

    def state(self) -> dict[str, Any]:
        return {name: subject.state_dict() for name, subject in self.objects.items()}

    def mark(self) -> None:
        """The objects now belong with the rest of the state."""
        with self._lock:  # the keeper writes over the copies of the mark before
            self._changed.wait_for(lambda: not self._readers)
            self._mark = _Mark(self._keeper.keep_copy(self.state()), self._fingerprinter)

    @contextlib.contextmanager
    def resting(self, resting: bool = True) -> Iterator[None]:
        """In the training thread: the objects do not change during the block, or for once do."""
        if not self.objects or resting == self._resting:
            yield
            return
        try:
            self._rest(resting)
            yield
            if resting:
                self.mark()
        finally:
            self._rest(not resting)

    def _rest(self, resting: bool) -> None:
        with self._lock:
            if resting and math.isfinite(self._left_at):
                self._longest_away = max(self._longest_away, time.monotonic() - self._left_at)
            if not resting:
                self._changed.wait_for(lambda: not self._readers)
                self._left_at, self._obstacle = time.monotonic(), _IN_A_BATCH
            self._resting = resting
            self._changed.notify_all()

    @contextlib.contextmanager
    def still(self, patience: Patience) -> Iterator[tuple[dict[str, Any], Verify | None]]:
        """The states, and the check that their copy must pass. Take every other lock first: training waits for this."""

        def is_time(seconds: float) -> bool:
            with self._lock:
                usual = min(max(2 * self._longest_away, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
                is_away = time.monotonic() > max(self._left_at + usual, self._look_again_at)
                return is_away or self._changed.wait_for(lambda: self._resting, seconds)

        if not self.objects:
            yield {}, None
            return
        with self._lock:
            self._readers += 1
        try:
            patience.until(is_time, self._obstacle)
            if self._resting:
                yield self.state(), None
            else:
                self._check()  # which spares a copy in vain
                yield self._mark.state(), self._check
        finally:
            with self._lock:
                self._readers -= 1
                self._changed.notify_all()

    def _check(self, read: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
        began = time.monotonic()
        if (name := self._mark.changed(read)) is not None:
            self._look_again_at = began + max(_SHORTEST_WAIT_S, (time.monotonic() - began) / _LOOKING_SHARE)
            self._obstacle = f"waiting for its next step(), as the extra_state {name} has changed since the last"
            raise Torn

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

    def loads(self, names: Mapping[str, Any], pick: Callable[[Any], Mapping[str, Any]]) -> list[Loader]:
        """`pick` finds what `wanted` has become, in the plan's state."""

        def load(name: str, state: Any, undo: contextlib.ExitStack) -> None:
            subject = self.objects[name]
            load_undoably(subject.state_dict(), subject.load_state_dict, pick(state)[name], undo)

        return [Loader(name, functools.partial(load, name)) for name in names]
