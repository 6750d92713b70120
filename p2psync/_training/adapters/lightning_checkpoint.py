"""What a Lightning module and its callbacks keep only through `on_save_checkpoint` and `on_load_checkpoint`."""

from __future__ import annotations

import functools
import operator
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from p2psync._format import tree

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


class HookState:
    """A part of the state. `save` fills it, and `restore` gives a peer's to the hooks."""

    def __init__(self, trainer: Any, version: str, savers: Sequence[Any], loaders: Sequence[Any]) -> None:
        """The hooks of `savers` and of `loaders` are called in this order."""
        self._trainer, self._version = trainer, version
        self._savers, self._loaders = savers, loaders
        self._changes: list[_Change] = []
        self._saved_at, self._slow_calls = time.monotonic(), 0

    @property
    def is_costly(self) -> bool:
        """Whether `save` should wait until a peer asks."""
        return self._slow_calls >= _COSTLY_CALLS

    def save(self) -> None:
        began = time.monotonic()
        self._changes = self._call(self._savers, "on_save_checkpoint", self._checkpoint()).changes()
        allowed, self._saved_at = max(_COSTLY_S, _COSTLY_SHARE * (began - self._saved_at)), time.monotonic()
        if not self.is_costly:
            self._slow_calls = self._slow_calls + 1 if self._saved_at - began > allowed else 0

    def restore(self) -> None:
        """Call it once all else is loaded, so that the hooks find the peer's weights and step in the checkpoint."""
        checkpoint = self._checkpoint()
        for (*parents, key), value in self._changes:
            functools.reduce(operator.getitem, parents, checkpoint)[key] = value
        self._call(self._loaders, "on_load_checkpoint", checkpoint)

    def _checkpoint(self) -> Any:
        return _Checkpoint(self._trainer, self._version)

    def _call(self, owners: Sequence[Any], hook: str, checkpoint: _Checkpoint) -> _Checkpoint:
        module = self._trainer.lightning_module
        for owner in owners:
            getattr(owner, hook)(*(() if owner is module else (self._trainer, module)), checkpoint)
        return checkpoint

    def state_dict(self) -> dict[str, Any]:
        """The values are under their paths' names, so that an error can name one."""
        return {tree.dotted(path): (path, value) for path, value in self._changes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._changes = [(tuple(path), value) for path, value in state.values()]
