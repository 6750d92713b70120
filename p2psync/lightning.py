"""Serve a Lightning `Trainer`, and join another: `attach(trainer, node, join=ticket)` before `trainer.fit()`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim.swa_utils import AveragedModel

from p2psync._node.api import ProgressOption
from p2psync._node.blocking import Node
from p2psync._options import DEFAULT_NAME
from p2psync._text import printable
from p2psync._training.adapters.attachment import Attachment, logger
from p2psync._training.adapters.wrappers import derives_from
from p2psync._training.part import Stateful, is_stateful
from p2psync._training.small_parts import Generators

__all__ = ["attach"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# Their state is about this machine's files and clock.
_LOCAL_CALLBACKS = ("Checkpoint", "Timer")
_BATCHES = "epoch_loop.batch_progress"


def attach(
    trainer: Any,
    node: Node,
    *,
    join: str | Iterable[str] | None = None,
    extra: Mapping[str, Stateful] | None = None,
    trainable_only: bool = False,
    name: str = DEFAULT_NAME,
    timeout: float | None = None,
    progress: ProgressOption = False,
) -> Attachment:
    """Serve the trainer's state while it fits. With several ranks, call it on each.

    Args:
        trainer: A `Trainer` of `lightning` or of `pytorch_lightning`.
        node: Serves and fetches the state.
        join: The ticket of a run to take over as training begins. `None`: only serve.
        extra, trainable_only, name: As for `TrainingSync`.
        timeout, progress: As for `TrainingSync.load`.
    """
    packages = (sys.modules[package] for package in _PACKAGES if package in sys.modules)
    if (package := next((package for package in packages if isinstance(trainer, package.Trainer)), None)) is None:
        raise TypeError(
            f"trainer must be a Lightning Trainer, not a {type(trainer).__name__}. Fabric uses TrainingSync"
        )
    missing = [name for name in ("_data_fetcher", "on_iteration_done") if not hasattr(trainer.fit_loop, name)]
    if join is not None and missing:
        raise TypeError(f"this Lightning lacks the fit_loop.{missing[0]} that a join needs. Install lightning 2.6")
    kind = type("P2PSync", (_Hooks, package.Callback), {})
    callback: Attachment = kind(node, join, extra, trainable_only, name, timeout, progress)
    callback._check_ahead(trainer.callbacks, _further_objects(trainer))  # the module comes only with `fit`
    trainer.callbacks.insert(0, callback)  # first, so that the block opens before the others change anything
    return callback


def _loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


class _Progress:
    """Where the loop and its loaders stand, as a part of the state. The hooks keep it up to date."""

    def __init__(self, trainer: Any) -> None:
        self.state: dict[str, Any] = {"in_epoch": True, "loaders_are_spent": False}
        self.note_loaders(trainer)
        self.note_loop(trainer)

    def note_loaders(self, trainer: Any) -> None:
        self.state["loaders"] = [loader.state_dict() if is_stateful(loader) else None for loader in _loaders(trainer)]
        self.state["loaders_are_spent"] = False

    def note_loop(self, trainer: Any) -> None:
        self.state["loop"] = loop = trainer.fit_loop.state_dict()
        loop["state_dict"].pop("combined_loader", None)  # by now the loaders are one batch further
        self.state["batches"] = (trainer.num_training_batches, trainer.accumulate_grad_batches, trainer.world_size)

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = {key: state[key] for key in self.state}


def _overrides(subject: object, method: str, *but: str) -> bool:
    """Lightning's base classes have methods that do nothing. Those of the classes named in `but` do not count."""
    owners = {kind.__name__ for kind in type(subject).__mro__ if method in vars(kind)}
    return bool(owners - {"Callback", "CheckpointHooks", "LightningDataModule", *but})


def _further_objects(trainer: Any) -> dict[str, Any]:
    """What a checkpoint of Lightning's holds besides the module, the loop, and the first optimizer and scheduler."""
    objects = {f"optimizer {number}": one for number, one in enumerate(trainer.optimizers) if number}
    objects |= {f"scheduler {n}": config.scheduler for n, config in enumerate(trainer.lr_scheduler_configs) if n}
    for callback in trainer.callbacks:
        if _overrides(callback, "state_dict") and not any(derives_from(callback, kind) for kind in _LOCAL_CALLBACKS):
            objects[callback.state_key] = callback
        averages = {name: one for name, one in vars(callback).items() if isinstance(one, AveragedModel)}
        objects |= {f"{callback.state_key} {name}": one for name, one in averages.items()}
    if _overrides(trainer.datamodule, "state_dict"):
        objects["datamodule"] = trainer.datamodule
    return objects


class _Hooks(Attachment):
    """The state is served as a batch begins. Only then have validation and all others' hooks done their work."""

    _where: _Progress
    _served_step: int | None = None
    _generators: Any = None
    """A joiner's, until its first batch begins."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._where, self._served_step = _Progress(trainer), None
        batches = self._where.state["batches"]
        subjects = {
            "model": trainer.strategy.model,
            "optimizer": next(iter(trainer.optimizers), None),
            "scheduler": next((config.scheduler for config in trainer.lr_scheduler_configs), None),
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
        }
        if self._start(trainer.global_step, {"lightning": self._where, **_further_objects(trainer)}, **subjects):
            generators = Generators(module)
            drawn = generators.state_dict()
            self._resume_loop(trainer)
            if reason := self._why_data_differs(trainer, batches):
                self._warn_of_difference(reason)
            self._resume_loaders(trainer, generators, drawn)
            if 0 <= trainer.max_epochs <= trainer.current_epoch or 0 <= trainer.max_steps <= trainer.global_step:
                logger.warning("joined at step %d, where max_epochs or max_steps ends this run.", trainer.global_step)
            hooked = [
                type(one).__name__
                for one in (module, *trainer.callbacks)
                if _overrides(one, "on_load_checkpoint", "WeightAveraging")  # whose averaged model travels anyway
            ]
            if hooked and not self._extra:
                logger.warning(
                    "joined without what %s restores in on_load_checkpoint. Give that to attach in extra=.",
                    " and ".join(hooked),
                )
            self._generators = drawn if self._where.state["in_epoch"] else None

    def on_train_batch_start(self, trainer: Any, module: Any, *_: object) -> None:
        if self._generators is not None:  # this is the moment at which the peer's state was taken
            loop, theirs = trainer.fit_loop, self._where.state["loop"]
            loop.epoch_loop.batch_progress.total.load_state_dict(theirs[_BATCHES]["total"])
            loop.epoch_loop.on_load_checkpoint(theirs["epoch_loop.state_dict"])
            loop.on_iteration_done()  # or it would not step ReduceLROnPlateau after this epoch
            Generators(module).load_state_dict(self._generators)
            self._generators = None
        if trainer.global_step != self._served_step:  # and so no gradients have accumulated
            self._offer(trainer, in_epoch=True)

    def on_before_optimizer_step(self, *_: object) -> None:
        self._open()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit":
            self._open()  # callbacks swap averaged weights in

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        if trainer.global_step != self._served_step:
            self._where.note_loaders(trainer)

    def on_train_epoch_end(self, *_: object) -> None:
        self._open()
        self._where.state["loaders_are_spent"] = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._offer(trainer, in_epoch=False)

    def _offer(self, trainer: Any, *, in_epoch: bool) -> None:
        self._open()
        self._where.note_loop(trainer)
        self._where.state["in_epoch"], self._served_step = in_epoch, trainer.global_step
        self._close(trainer.global_step, last=not in_epoch)

    def _resume_loop(self, trainer: Any) -> None:
        loop, theirs = trainer.fit_loop, self._where.state["loop"]
        # The batch that was about to begin is yet to be fetched here.
        loop.load_state_dict({**theirs, _BATCHES: {**theirs[_BATCHES], "is_last_batch": False}})
        if self._where.state["in_epoch"]:
            loop.reset()
        else:
            loop.on_iteration_done()
            loop.epoch_loop.restarting = False

    def _why_data_differs(self, trainer: Any, batches: tuple[float, int, int]) -> str | None:
        state, loaders = self._where.state, _loaders(trainer)
        if not all(map(is_stateful, loaders)) or None in state["loaders"] or len(loaders) != len(state["loaders"]):
            return "Lightning begins a plain DataLoader anew. On both sides, use torchdata's StatefulDataLoader"
        counts = zip(
            ("the number of batches", "accumulate_grad_batches", "world_size"), state["batches"], batches, strict=False
        )
        if differences := [f"{name} is {printable(a, 20)} there and {b} here" for name, a, b in counts if a != b]:
            return ", ".join(differences)
        if math.isinf(batches[0]):
            return "Lightning reads one batch ahead in a loader that has no length, and that batch is skipped"
        if state["loaders_are_spent"] and trainer.reload_dataloaders_every_n_epochs:
            return "the peer had just reloaded its loaders"
        return None

    def _resume_loaders(self, trainer: Any, generators: Generators, drawn: Any) -> None:
        state, loaders = self._where.state, _loaders(trainer)
        resumes = len(loaders) == len(state["loaders"]) and state["batches"][2] == trainer.world_size

        def begin(epoch: int) -> None:
            for loader in loaders:
                for sampler in (getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)):
                    if set_epoch := getattr(getattr(sampler, "sampler", sampler), "set_epoch", None):
                        set_epoch(epoch)
            generators.load_state_dict(drawn)
            iter(trainer.fit_loop._data_fetcher)

        for loader, theirs in zip(loaders, state["loaders"] if resumes else (), strict=False):
            if theirs is not None and is_stateful(loader):
                loader.load_state_dict(theirs)
        if state["loaders_are_spent"]:
            begin(trainer.current_epoch - 1)
        begin(trainer.current_epoch)
        trainer.fit_loop._resuming_from_checkpoint = True  # or it would begin them once more
