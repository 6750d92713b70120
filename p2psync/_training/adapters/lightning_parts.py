"""What a Lightning `Trainer` has to hand over, besides its module and its first optimizer."""

from __future__ import annotations

from typing import Any

from torch.optim.swa_utils import AveragedModel

from p2psync._training.adapters.lightning_checkpoint import HookState
from p2psync._training.adapters.lightning_feed import Feed
from p2psync._training.adapters.wrappers import derives_from
from p2psync._training.part import is_stateful

# Their state is about this machine's files and clock.
_LOCAL_CALLBACKS = ("Checkpoint", "Timer", "P2PSync")


def counts(trainer: Any) -> dict[str, float]:
    """With other values of these, the same step is another batch."""
    names = ("num_training_batches", "accumulate_grad_batches", "world_size")
    return {name: getattr(trainer, name) for name in names}


class Progress:
    """Where the loop and its loaders stand, as a part of the state. The hooks keep it up to date."""

    def __init__(self, trainer: Any, feed: Feed) -> None:
        self._trainer, self._feed = trainer, feed
        self.state: dict[str, Any] = {}
        self.note_loaders()
        self.note_loop(in_epoch=True)

    def note_loaders(self) -> None:
        self.state["loaders"] = [loader.state_dict() if is_stateful(loader) else None for loader in self._feed.loaders]
        self.state["loaders_are_spent"] = False

    def note_loop(self, *, in_epoch: bool) -> None:
        self.state["loop"] = loop = self._trainer.fit_loop.state_dict()
        loop["state_dict"].pop("combined_loader", None)  # by now the loaders are one batch further
        self.state["counts"] = counts(self._trainer)
        self.state["reloaded_at"] = getattr(self._trainer.fit_loop, "_last_train_dl_reload_epoch", 0)
        self.state["in_epoch"], self.state["feed"] = in_epoch, self._feed.state(in_epoch=in_epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = {key: state[key] for key in self.state}


def _overrides(subject: object, method: str, *but: str) -> bool:
    """Lightning's base classes have methods that do nothing. Those of the classes named in `but` do not count."""
    owners = {kind.__name__ for kind in type(subject).__mro__ if method in vars(kind)}
    return bool(owners - {"Callback", "CheckpointHooks", "LightningDataModule", *but})


def _callbacks(trainer: Any) -> list[Any]:
    return [one for one in trainer.callbacks if not any(derives_from(one, kind) for kind in _LOCAL_CALLBACKS)]


def hook_state(trainer: Any, version: str) -> HookState | None:
    """None if nothing would restore it. The hooks that save are then left alone, as they may write files."""
    module, callbacks = trainer.lightning_module, _callbacks(trainer)
    # In Lightning's order. The averaged model of WeightAveraging travels by itself.
    savers = [one for one in (*callbacks, module) if _overrides(one, "on_save_checkpoint", "WeightAveraging")]
    loaders = [one for one in (module, *callbacks) if _overrides(one, "on_load_checkpoint", "WeightAveraging")]
    return HookState(trainer, version, savers, loaders) if loaders else None


def further_objects(trainer: Any) -> dict[str, Any]:
    """What a checkpoint of Lightning's holds besides the module, the loop, and the first optimizer and scheduler."""
    objects = {f"optimizer {number}": one for number, one in enumerate(trainer.optimizers) if number}
    objects |= {f"scheduler {n}": config.scheduler for n, config in enumerate(trainer.lr_scheduler_configs) if n}
    for callback in _callbacks(trainer):
        if _overrides(callback, "state_dict"):
            objects[callback.state_key] = callback
        averages = {name: one for name, one in vars(callback).items() if isinstance(one, AveragedModel)}
        objects |= {f"{callback.state_key} {name}": one for name, one in averages.items()}
    if _overrides(trainer.datamodule, "state_dict"):
        objects["datamodule"] = trainer.datamodule
    return objects
