"""The callback that serves a Lightning `Trainer`'s state, and puts a joiner's loop where the peer's was."""

from __future__ import annotations

import math
import warnings
from typing import Any

from p2psync._errors import StateMismatchError
from p2psync._text import printable
from p2psync._training.adapters.attachment import Attachment, logger
from p2psync._training.adapters.lightning_checkpoint import HookState
from p2psync._training.adapters.lightning_feed import Feed, samplers_of
from p2psync._training.adapters.lightning_parts import Progress, counts, further_objects, hook_state
from p2psync._training.part import is_stateful
from p2psync._training.small_parts import Generators

_BATCHES = "epoch_loop.batch_progress"


def _cannot_go_on(reason: str) -> StateMismatchError:
    return StateMismatchError(
        f"cannot go on from the peer's batch: {reason}. Give both sides the same data and settings, or a loader that "
        "saves its place, such as torchdata's StatefulDataLoader."
    )


class Hooks(Attachment):
    """The state is served as a batch begins. Only then have validation and all others' hooks done their work."""

    _feed: Feed
    _version: str
    _where: Progress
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
        self._where, self._served_step = Progress(trainer, self._feed), None
        self._hook_state = hook_state(trainer, self._version)
        extra = {"lightning": self._where, **further_objects(trainer)}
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
            for name, ours in counts(trainer).items()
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
        theirs, ours = self._where.state["counts"], counts(trainer)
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
