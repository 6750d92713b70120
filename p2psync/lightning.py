"""Serve a Lightning `Trainer`, and join another: `attach(trainer, node, join=ticket)` before `trainer.fit()`."""

from __future__ import annotations

import math
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim.swa_utils import AveragedModel

from p2psync._errors import StateMismatchError
from p2psync._node.api import ProgressOption
from p2psync._node.blocking import Node
from p2psync._options import DEFAULT_NAME
from p2psync._text import printable
from p2psync._training.adapters.attachment import Attachment, check_release, logger
from p2psync._training.adapters.lightning_checkpoint import HookState
from p2psync._training.adapters.lightning_feed import Feed, samplers_of
from p2psync._training.adapters.wrappers import derives_from
from p2psync._training.averaging.method_settings import Averaging
from p2psync._training.part import Stateful, is_stateful
from p2psync._training.small_parts import Generators

__all__ = ["attach"]

_PACKAGES = {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch-lightning"}  # and their names for pip
# Their state is about this machine's files and clock.
_LOCAL_CALLBACKS = ("Checkpoint", "Timer", "P2PSync")
# As training ends, each would put its own average of this member's weights in place of the merged model.
_REPLACING_CALLBACKS = ("WeightAveraging", "StochasticWeightAveraging")
_BATCHES = "epoch_loop.batch_progress"
_LOOP_MEMBERS = (
    "_data_fetcher",
    "_load_combined_loader_states",
    "_last_train_dl_reload_epoch",
    "_resuming_from_checkpoint",
    "on_iteration_done",
)
_LOWEST_TO_JOIN = "2.5.3"  # the first with _resuming_from_checkpoint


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
    average: bool | Averaging = False,
) -> Attachment:
    """Serve the trainer's state while it fits. With several ranks, call it on each.

    Args:
        trainer: A `Trainer` of `lightning` or of `pytorch_lightning`.
        node: Serves and fetches the state.
        join: The ticket of a run to take over as training begins. `None`: only serve.
        extra, trainable_only, name, average: As for `TrainingSync`.
        timeout, progress: As for `TrainingSync.load`.
    """
    packages = (sys.modules[package] for package in _PACKAGES if package in sys.modules)
    if (package := next((package for package in packages if isinstance(trainer, package.Trainer)), None)) is None:
        raise TypeError(
            f"trainer must be a Lightning Trainer, not a {type(trainer).__name__}. Fabric uses TrainingSync"
        )
    if join is not None:
        check_release(_PACKAGES[package.__name__], package.__version__, _LOWEST_TO_JOIN)
        if missing := [name for name in _LOOP_MEMBERS if not hasattr(trainer.fit_loop, name)]:
            raise TypeError(f"this Lightning lacks the fit_loop.{missing[0]} that a join needs. Install lightning 2.6")
    if average and (trainer.min_epochs or trainer.min_steps):
        raise ValueError(
            "average cannot be used with min_epochs or min_steps, as the group ends the run. Leave them out"
        )
    for replacing in _REPLACING_CALLBACKS if average else ():
        if any(derives_from(one, replacing) for one in trainer.callbacks):
            raise ValueError(f"average cannot be used with {replacing}, which replaces the merged model. Leave it out")
    kind = type("P2PSync", (_Hooks, package.Callback), {})
    callback: _Hooks = kind(node, join, extra, trainable_only, name, timeout, progress, average)
    callback._check_ahead(trainer.callbacks, _further_objects(trainer))  # the module comes only with `fit`
    callback._feed, callback._version = Feed(trainer), package.__version__
    trainer.callbacks.insert(0, callback)  # first, so that the block opens before the others change anything
    return callback


def _counts(trainer: Any) -> dict[str, float]:
    """With other values of these, the same step is another batch."""
    names = ("num_training_batches", "accumulate_grad_batches", "world_size")
    return {name: getattr(trainer, name) for name in names}


class _Progress:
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
        self.state["counts"] = _counts(self._trainer)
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


def _hook_state(trainer: Any, version: str) -> HookState | None:
    """None if nothing would restore it. The hooks that save are then left alone, as they may write files."""
    module, callbacks = trainer.lightning_module, _callbacks(trainer)
    # In Lightning's order. The averaged model of WeightAveraging travels by itself.
    savers = [one for one in (*callbacks, module) if _overrides(one, "on_save_checkpoint", "WeightAveraging")]
    loaders = [one for one in (module, *callbacks) if _overrides(one, "on_load_checkpoint", "WeightAveraging")]
    return HookState(trainer, version, savers, loaders) if loaders else None


def _cannot_go_on(reason: str) -> StateMismatchError:
    return StateMismatchError(
        f"cannot go on from the peer's batch: {reason}. Give both sides the same data and settings, or a loader that "
        "saves its place, such as torchdata's StatefulDataLoader."
    )


def _further_objects(trainer: Any) -> dict[str, Any]:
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


class _Hooks(Attachment):
    """The state is served as a batch begins. Only then have validation and all others' hooks done their work."""

    _feed: Feed
    _version: str
    _where: _Progress
    _hook_state: HookState | None
    _served_step: int | None = None
    _generators: Any = None
    """A joiner's, until its first batch begins."""
    _replays = _has_warned = False

    def state_dict(self) -> dict[str, int]:
        """For Lightning's checkpoints, which leave out an empty one."""
        return self._skipped.state_dict() if self._skipped.steps else {}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._skipped.load_state_dict(state)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._average and not module.automatic_optimization:
            raise TypeError(
                "average cannot be used with automatic_optimization=False, where the module keeps its own schedule. "
                "Use p2psync.TrainingSync in its training_step"
            )
        self._where, self._served_step = _Progress(trainer, self._feed), None
        self._hook_state = _hook_state(trainer, self._version)
        extra = {"lightning": self._where, **_further_objects(trainer)}
        if self._hook_state is not None:
            extra["on_load_checkpoint"] = self._hook_state
        subjects = {
            "model": trainer.strategy.model,
            "optimizer": next(iter(trainer.optimizers), None),
            "scheduler": next((config.scheduler for config in trainer.lr_scheduler_configs), None),
            "scaler": getattr(trainer.precision_plugin, "scaler", None),
        }
        has_joined = self._start(trainer.global_step, extra, **subjects)
        if self._averaged is not None:
            self._averaged.show_batches()
        if not has_joined:
            return
        drawn = Generators(module).state_dict()
        with self._joining():
            self._resume_loop(trainer)
            if self._hook_state is not None:
                self._hook_state.restore()
            if self._average:
                self._begin_own_data(trainer)
            else:
                self._resume_data(trainer, drawn)
        if 0 <= trainer.max_epochs <= trainer.current_epoch or 0 <= trainer.max_steps <= trainer.global_step:
            logger.warning("joined at step %d, where max_epochs or max_steps ends this run.", trainer.global_step)
        self._generators = drawn if self._where.state["in_epoch"] else None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: object, *_: object) -> None:
        if self._generators is not None:  # this is the moment at which the peer's state was taken
            with self._joining():
                self._check_batch()
            loop, theirs = trainer.fit_loop, self._where.state["loop"]
            loop.epoch_loop.batch_progress.total.load_state_dict(theirs[_BATCHES]["total"])
            loop.epoch_loop.on_load_checkpoint(theirs["epoch_loop.state_dict"])
            loop.on_iteration_done()  # or it would not step ReduceLROnPlateau after this epoch
            Generators(module).load_state_dict(self._generators)
            self._generators = None
        if trainer.global_step != self._served_step:  # and so no gradients have accumulated
            self._offer(trainer, in_epoch=True)
        if self._averaged is not None:
            self._averaged.witness.see(batch)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._averaged is not None and self._averaged.member:
            self._shuffle_apart(trainer)

    def on_before_optimizer_step(self, *_: object) -> None:
        self._open()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if trainer.state.fn == "fit":
            self._open()  # callbacks swap averaged weights in

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        if trainer.global_step != self._served_step:
            self._where.note_loaders()
            if self._averaged is not None:
                self._follow_the_group(trainer, self._averaged.ahead)

    def _follow_the_group(self, trainer: Any, ahead: int) -> None:
        """The last merge comes before the hooks that save a checkpoint."""
        last_step = trainer.estimated_stepping_batches if trainer.estimated_stepping_batches >= 0 else math.inf
        steps_in = {"step": 1, "epoch": -(-trainer.num_training_batches // trainer.accumulate_grad_batches)}
        for skipped in self._skip_ahead(trainer.global_step, last_step):
            for config in trainer.lr_scheduler_configs:
                if not config.reduce_on_plateau and (skipped + 1) % (steps_in[config.interval] * config.frequency) == 0:
                    trainer.lightning_module.lr_scheduler_step(config.scheduler, None)
        if trainer.global_step + ahead >= last_step:
            trainer.should_stop = True
            self._close(trainer.global_step, serve=False)
            self._finish()

    def on_train_epoch_end(self, *_: object) -> None:
        self._open()
        self._where.state["loaders_are_spent"] = True

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._averaged is not None:  # a callback may have stopped it
            self._close(trainer.global_step, serve=False)
            self._finish()
        self._offer(trainer, in_epoch=False)

    def _offer(self, trainer: Any, *, in_epoch: bool) -> None:
        self._open()
        self._where.note_loop(in_epoch=in_epoch)
        self._served_step = step = trainer.global_step
        hooks = self._hook_state
        is_whole = hooks is None or hooks.save(is_needed=not in_epoch or self._is_awaited(step))
        self._close(step, last=not in_epoch, serve=is_whole)

    def _resume_loop(self, trainer: Any) -> None:
        loop, theirs = trainer.fit_loop, self._where.state["loop"]
        # The batch that was about to begin is yet to be fetched here.
        loop.load_state_dict({**theirs, _BATCHES: {**theirs[_BATCHES], "is_last_batch": False}})
        if self._where.state["in_epoch"]:
            loop.reset()
            loop.setup_data()  # which reloads the loaders now, if that is due
            loop._last_train_dl_reload_epoch = self._where.state["reloaded_at"]
        else:
            loop.on_iteration_done()
            loop.epoch_loop.restarting = False

    def _resume_data(self, trainer: Any, drawn: Any) -> None:
        state, loaders = self._where.state, self._feed.loaders
        all_save = all(map(is_stateful, loaders)) and None not in state["loaders"]
        self._replays = not (all_save and len(loaders) == len(state["loaders"]))
        reason = ", ".join(
            f"{name} is {printable(theirs, 20)} there and {ours} here"
            for name, ours in _counts(trainer).items()
            if (theirs := state["counts"][name]) != ours
        )
        if not self._replays:
            reason = reason or self._why_loaders_miss(trainer)
            self._resume_loaders(trainer, drawn)
        elif state["feed"]["batch"] is None:
            raise _cannot_go_on("its module fetches for itself, with dataloader_iter")
        elif reason and state["in_epoch"]:
            raise _cannot_go_on(reason)
        else:
            self._set_epoch(trainer.current_epoch)
            self._feed.replay(state["feed"])
            _spare_the_resume_warning(trainer.fit_loop.epoch_loop)
        trainer.fit_loop._resuming_from_checkpoint = True  # or it would begin the loaders once more
        if reason:
            self._warn_of_difference(reason)
        self._has_warned = bool(reason)

    def _begin_own_data(self, trainer: Any) -> None:
        """The rest of the peer's epoch is filled from the start of this member's own order."""
        theirs, ours = self._where.state["counts"], _counts(trainer)
        steps = [one["num_training_batches"] / one["accumulate_grad_batches"] for one in (theirs, ours)]
        if steps[0] != steps[1] and trainer.max_steps < 0:
            self._warn_of_other_schedule("an epoch has {:.0f} steps there and {:.0f} here".format(*steps))
        self._shuffle_apart(trainer)
        iter(trainer.fit_loop._data_fetcher)
        _spare_the_resume_warning(trainer.fit_loop.epoch_loop)
        trainer.fit_loop._resuming_from_checkpoint = self._has_warned = True

    def _shuffle_apart(self, trainer: Any) -> None:
        self._set_epoch(epoch := self._apart(trainer.current_epoch))
        for generator in self._feed.own_generators():
            generator.manual_seed(generator.initial_seed() % (1 << 32) + epoch)

    def _why_loaders_miss(self, trainer: Any) -> str:
        if math.isinf(trainer.num_training_batches):
            return "Lightning reads one batch ahead in a loader that has no length, and that batch is skipped"
        if self._where.state["loaders_are_spent"] and trainer.reload_dataloaders_every_n_epochs:
            return "the peer had just reloaded its loaders"
        return ""

    def _resume_loaders(self, trainer: Any, drawn: Any) -> None:
        state = self._where.state
        if state["counts"]["world_size"] == trainer.world_size:
            for loader, theirs in zip(self._feed.loaders, state["loaders"], strict=True):
                loader.load_state_dict(theirs)
        for epoch in range(trainer.current_epoch - bool(state["loaders_are_spent"]), trainer.current_epoch + 1):
            self._set_epoch(epoch)
            Generators(trainer.lightning_module).load_state_dict(drawn)
            iter(trainer.fit_loop._data_fetcher)
        self._feed.resume(state["feed"])

    def _set_epoch(self, epoch: int) -> None:
        for loader in self._feed.loaders:
            for sampler in samplers_of(loader):
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(epoch)

    def _check_batch(self) -> None:
        if self._feed.has_fetched(self._where.state["feed"]) or self._has_warned:
            return
        if self._replays:
            raise _cannot_go_on(
                "this loader gives another batch in that place. Its data differs, or it keeps state from epoch to "
                "epoch, as persistent workers do with their random numbers"
            )
        self._warn_of_difference("this loader gives another batch than the peer's")


def _spare_the_resume_warning(epoch_loop: Any) -> None:
    """As its epoch begins, Lightning would say that the loader begins anew."""
    reset = epoch_loop.reset

    def reset_once() -> None:
        del epoch_loop.reset
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch")
            reset()

    epoch_loop.reset = reset_once
