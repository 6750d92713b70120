"""What a Lightning module and its callbacks keep only through `on_save_checkpoint` and `on_load_checkpoint`."""

from __future__ import annotations

import functools
import io
import operator
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, cast

from blake3 import blake3
from torch import Tensor

from p2psync._errors import NoStateError, StateMismatchError, UnsupportedValueError
from p2psync._format import manifest, tree
from p2psync._text import printable
from p2psync._training.part import Part

_Change = tuple[tree.Path, Any]
# Hooks are costly once they have taken this long, and this share of a step, this often in a row.
_COSTLY_S, _COSTLY_SHARE, _COSTLY_CALLS = 0.002, 0.005, 3


class _Checkpoint(MutableMapping[str, Any]):
    """Lightning's checkpoint. Its own entries travel anyway, and are made only if a hook looks at them."""

    def __init__(self, trainer: Any, version: str) -> None:
        module = trainer.lightning_module
        self._unmade: dict[str, Callable[[], Any]] = {
            "epoch": lambda: trainer.current_epoch,
            "global_step": lambda: trainer.global_step,
            "pytorch-lightning_version": lambda: version,
            "state_dict": module.state_dict,
            "loops": lambda: {"fit_loop": trainer.fit_loop.state_dict()},
            "callbacks": lambda: {one.state_key: state for one in trainer.callbacks if (state := one.state_dict())},
            "optimizer_states": lambda: [optimizer.state_dict() for optimizer in trainer.optimizers],
            "lr_schedulers": lambda: [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        }
        if module.hparams:
            self._unmade["hyper_parameters"] = lambda: dict(module.hparams)
        self._as_made: dict[str, Any] = {}
        self._entries: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        if make := self._unmade.pop(key, None):
            self._as_made[key] = entry = make()
            # In containers of its own: an optimizer's `state_dict` has the very dicts that it steps with.
            self._entries[key] = tree.map_leaves(entry, lambda _, leaf: leaf)
        return self._entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._unmade.pop(key, None)
        self._entries[key] = value

    def __delitem__(self, key: str) -> None:
        if self._unmade.pop(key, None) is None:
            del self._entries[key]

    def __contains__(self, key: object) -> bool:
        return key in self._unmade or key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter([*self._entries, *self._unmade])

    def __len__(self) -> int:
        return len(self._entries) + len(self._unmade)

    def changes(self) -> list[_Change]:
        """What has been added or replaced, at any depth."""
        return list(_changes(self._as_made, self._entries, ()))


def _changes(old: Any, new: Any, path: tree.Path) -> Iterator[_Change]:
    both_dicts = isinstance(old, Mapping) and isinstance(new, Mapping)
    if both_dicts or (type(old) is type(new) is list and len(old) == len(new)):
        for key, item in tree.children(new):
            if both_dicts and key not in old:
                yield (*path, key), item
            else:
                yield from _changes(old[key], item, (*path, key))
    elif not (old is new or (type(old) is type(new) is tuple and not any(_changes([*old], [*new], path)))):
        yield path, new


def _digest(value: object) -> bytes | None:
    """Of a value that cannot travel. Without pickle's memo, equal values give the same bytes."""
    pickler = pickle.Pickler(written := io.BytesIO(), 5)
    pickler.fast = True
    try:
        pickler.dump(value)
    except Exception:  # it runs the value's own code
        return None
    return blake3(written.getbuffer()).digest()


def _travels(leaf: object) -> bool:
    try:
        return isinstance(leaf, Tensor) or bool(manifest.draft(leaf))
    except UnsupportedValueError:
        return False


class HookState(Part):
    """`save` fills it, and `restore` gives a peer's to the hooks. With several ranks, all must make the same calls.

    An entry is a path, a value, and the digests of the leaves that were taken out of it because they cannot travel.
    """

    def __init__(self, trainer: Any, version: str, savers: Sequence[Any], loaders: Sequence[Any]) -> None:
        """The hooks of `savers` and of `loaders` are called in this order."""
        super().__init__(self)
        self._trainer, self._version = trainer, version
        self._savers, self._loaders = savers, loaders
        self._entries: list[tuple[tree.Path, Any, dict[tree.Path, bytes | None]]] = []
        self._failure: str | None = None
        self._saved_at, self._calls, self._slow_calls = time.monotonic(), 0, 0
        self._is_costly = False

    def save(self, *, is_needed: bool) -> bool:
        """Returns whether it has. Costly hooks are called only if a rank needs it, and then by all."""
        if self._is_costly and not self._on_any_rank(is_needed):
            return False
        began, self._entries, self._failure = time.monotonic(), [], None
        try:
            self._entries = [(path, value, {}) for path, value in self._saved().changes()]
        except Exception as error:  # Lightning would not have called them now, so training must go on
            self._failure = f"on_save_checkpoint raised {printable(repr(error))} at step {self._trainer.global_step}"
        allowed, self._saved_at = max(_COSTLY_S, _COSTLY_SHARE * (began - self._saved_at)), time.monotonic()
        self._slow_calls = self._slow_calls + 1 if self._saved_at - began > allowed else 0
        self._calls += 1
        # Ranks agree ever more rarely, since that waits for their GPUs.
        if not self._is_costly and (self._trainer.world_size == 1 or self._calls.bit_count() == 1):
            self._is_costly = self._on_any_rank(self._slow_calls >= _COSTLY_CALLS)
        return True

    def _on_any_rank(self, is_true: bool) -> bool:
        """A hook may hold a collective, so all ranks must decide alike."""
        return bool(self._trainer.strategy.reduce_boolean_decision(is_true, all=False))

    def restore(self) -> None:
        """Call it once all else is loaded, so that the hooks find the peer's weights and step in the checkpoint."""
        own: dict[tree.Path, Any] = {}
        if self._on_any_rank(any(digests for _, _, digests in self._entries)):
            own = {at: leaf for path, value in self._saved().changes() for at, leaf in tree.leaves(value, path)}
        stand_ins = {at: digest for _, _, digests in self._entries for at, digest in digests.items()}
        for at, digest in stand_ins.items():
            if digest is None or at not in own or _digest(own[at]) != digest:
                raise StateMismatchError(
                    f"the peer's on_save_checkpoint saves {printable(tree.show(at))}, which cannot travel and is not "
                    "known to be the same here. Save it as tensors and plain Python values."
                )
        checkpoint = _Checkpoint(self._trainer, self._version)
        for path, value, _ in self._entries:
            whole = tree.map_leaves(value, lambda at, leaf: own[at] if at in stand_ins else leaf, path)
            functools.reduce(operator.getitem, path[:-1], cast("Any", checkpoint))[path[-1]] = whole
        self._call(self._loaders, "on_load_checkpoint", checkpoint)

    def _saved(self) -> _Checkpoint:
        return self._call(self._savers, "on_save_checkpoint", _Checkpoint(self._trainer, self._version))

    def _call(self, owners: Sequence[Any], hook: str, checkpoint: _Checkpoint) -> _Checkpoint:
        module = self._trainer.lightning_module
        for owner in owners:
            getattr(owner, hook)(*(() if owner is module else (self._trainer, module)), checkpoint)
        return checkpoint

    def state_dict(self) -> dict[str, Any]:
        """The entries are under their paths' names, so that an error can name one."""
        return {tree.dotted(entry[0]): entry for entry in self._entries}

    def finished(self, kept: Any) -> Any:
        if self._failure is not None:
            raise NoStateError(self._failure)
        return {name: _for_travel(path, value) for name, (path, value, _) in kept.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._entries = [(tuple(path), value, dict(digests)) for path, value, digests in state.values()]


def _for_travel(path: tree.Path, value: Any) -> tuple[tree.Path, Any, dict[tree.Path, bytes | None]]:
    digests = {at: _digest(leaf) for at, leaf in tree.leaves(value, path) if not _travels(leaf)}
    return path, tree.map_leaves(value, lambda at, leaf: None if at in digests else leaf, path), digests
