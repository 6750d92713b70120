"""Serve a Hugging Face `Trainer`, and join another: `attach(trainer, node, join=ticket)` before `trainer.train()`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import transformers
from transformers import Trainer, TrainerCallback

from p2psync._node.api import ProgressOption
from p2psync._node.blocking import Node
from p2psync._options import DEFAULT_NAME
from p2psync._text import printable
from p2psync._training.adapters.attachment import Attachment, check_release, logger
from p2psync._training.averaging.method_settings import Averaging
from p2psync._training.part import Stateful
from p2psync._training.small_parts import Generators

__all__ = ["attach"]

_COUNTERS = ("global_step", "epoch", "num_input_tokens_seen", "total_flos")
# With other values of these, the same step is another batch or another update.
_ARGUMENTS = ("seed", "data_seed", "train_batch_size", "gradient_accumulation_steps", "world_size")
_UPDATES = ("warmup_steps", "lr_scheduler_type", "max_grad_norm", "label_smoothing_factor", "fp16", "bf16")
# These are in the optimizer's state, so the peer's replace the joiner's.
_TAKEN_OVER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_SCHEDULE = ("max_steps", "warmup_steps", "lr_scheduler_type")
_POSITION = ("epoch", "num_update_steps_per_epoch", "epochs_trained", "steps_trained_in_current_epoch")
_SAVED_AS = "p2psync"  # among the callbacks' states in a checkpoint
_LOWEST_TO_JOIN = "5.3"  # the first with Trainer._run_epoch
_BY_HAND = "Install transformers 5.27, or join with p2psync.TrainingSync from a callback of your own"


def attach(
    trainer: Trainer,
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
    """Serve the trainer's state while it trains. With several ranks, call it on each.

    Args:
        trainer: A `Trainer`, or a subclass of it.
        node: Serves and fetches the state.
        join: The ticket of a run to take over as training begins. `None`: only serve.
        extra, trainable_only, name, average: As for `TrainingSync`.
        timeout, progress: As for `TrainingSync.load`.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a transformers.Trainer, not a {type(trainer).__name__}")
    if join is not None:
        check_release("transformers", transformers.__version__, _LOWEST_TO_JOIN)
        _check_hooks(trainer)
    if average:
        _check_averaging(trainer)
    callback = _Callback(node, join, extra, trainable_only, name, timeout, progress, average)
    subjects = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
    callback._check_ahead(trainer.callback_handler.callbacks, {}, **subjects)
    callback.trainer = trainer
    trainer.add_callback(callback)
    return callback


def _check_hooks(trainer: Any) -> None:
    """Trainer sets its data position only from a checkpoint on disk, before there is an optimizer to load into."""
    missing = [name for name in ("_run_epoch", "_load_rng_state", "_evaluate") if not hasattr(trainer, name)]
    if missing or not inspect.signature(Trainer._run_epoch).parameters.keys() >= set(_POSITION):
        raise TypeError(f"this Trainer lacks the {(missing or ['_run_epoch'])[0]} that a join needs. {_BY_HAND}")


def _check_averaging(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        sharder = "DeepSpeed" if trainer.is_deepspeed_enabled else "FSDP"
        raise TypeError(f"average cannot be used with {sharder}. Each member needs the whole model: use DDP")
    if trainer.args.load_best_model_at_end:
        raise ValueError(
            "average cannot be used with load_best_model_at_end, which would put this member's own best weights in "
            "place of the merged model. Turn it off"
        )


class _Progress:
    """Where the trainer stands, as a part of the state."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.evaluates = bool(trainer.args.eval_on_start)
        """An evaluation comes before the next step. It draws random numbers, and may step the scheduler."""
        loader, args = trainer.callback_handler.train_dataloader, trainer.args
        values = {name: getattr(args, name, None) for name in (*_ARGUMENTS, *_UPDATES, *_TAKEN_OVER)}
        self.settings = {name: str(getattr(value, "value", value)) for name, value in values.items()}
        self.settings["max_steps"] = str(trainer.state.max_steps)
        self.settings["number of batches"] = str(len(loader) if _has_length(loader) else None)
        self.theirs = self.settings

    def state_dict(self) -> dict[str, Any]:
        counters = {name: getattr(self._trainer.state, name) for name in _COUNTERS}
        return {**counters, "evaluates": self.evaluates, "settings": self.settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self._trainer.state, name, state[name])
        self.evaluates, self.theirs = bool(state["evaluates"]), dict(state["settings"])


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) is not None
    except TypeError:
        return False


class _Callback(Attachment, TrainerCallback):
    trainer: Any
    _is_positioned = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self.trainer
        callbacks = trainer.callback_handler.callbacks
        # Last, so that the block covers the others' on_step_end. The list is in use, so it is replaced.
        trainer.callback_handler.callbacks = [*(other for other in callbacks if other is not self), self]
        self._where = _Progress(trainer)
        # These change the weights during the backward pass.
        self._steps_early = trainer.is_deepspeed_enabled or any(
            word in str(args.optim) for word in ("lomo", "layerwise")
        )
        subjects = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        subjects |= {"model": trainer.model_wrapped, "scaler": trainer.accelerator.scaler}
        if self._average:
            self._skipped.load_state_dict(state.stateful_callbacks.get(_SAVED_AS, {"steps": 0}))
        resumed = state.global_step > 0
        if self._start(state.global_step, {"trainer": self._where}, **subjects):
            self._take_position(args, state)
        elif resumed:  # Trainer has yet to restore its generators
            return
        self._close(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._is_positioned:
            raise TypeError(f"this Trainer has a loop of its own, in which a join cannot set the position. {_BY_HAND}")
        if self._steps_early:
            self._open()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._open()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._open()  # a subclass may have skipped the hook before
        ends_epoch = args.eval_strategy == "epoch" and state.epoch % 1 == 0 and args.eval_delay <= state.epoch
        self._where.evaluates = bool(control.should_evaluate or ends_epoch)
        scheduler = self.trainer.lr_scheduler
        for _skipped in self._skip_ahead(state.global_step, state.max_steps):
            if "metrics" not in inspect.signature(scheduler.step).parameters:  # or else evaluations step it
                scheduler.step()
        if self._skipped.steps:
            state.stateful_callbacks[_SAVED_AS] = self._skipped.state_dict()
        self._close(state.global_step)
        if self._averaged is not None and self._averaged.run_step >= state.max_steps:  # as at its own last step
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"
            control.should_evaluate |= args.eval_strategy == "steps"
        if control.should_training_stop:
            self._finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._averaged is not None:  # a callback may have stopped it between two steps
            self._close(state.global_step)
            self._finish()
        self._open()  # Trainer may have loaded its best weights
        self._where.evaluates = False
        self._close(state.global_step, last=True)

    def _take_position(self, args: Any, state: Any) -> None:
        trainer, where = self.trainer, self._where
        differences = {
            name: f"{name} is {printable(where.theirs.get(name), 80)} there and {ours} here"
            for name, ours in where.settings.items()
            if where.theirs.get(name) != ours
        }
        if replaced := [differences.pop(name) for name in _TAKEN_OVER if name in differences]:
            logger.warning("joined, and goes on with the peer's optimizer settings: %s.", ", ".join(replaced))
        if self._average:
            if other := [differences[name] for name in _SCHEDULE if name in differences]:
                self._warn_of_other_schedule(", ".join(other))
        elif differences or args.ignore_data_skip:
            self._warn_of_difference(", ".join(differences.values()) or "ignore_data_skip is set")
        # Its logs average over the steps since these.
        trainer._globalstep_last_logged = trainer._initial_global_step = state.global_step
        trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        generators = Generators(trainer.model)
        self._is_positioned = False
        trainer._run_epoch = functools.partial(
            self._first_epoch, trainer._run_epoch, generators, generators.state_dict()
        )

    def _first_epoch(self, run_epoch: Callable[..., None], generators: Generators, drawn: Any, **options: Any) -> None:
        """Pass over the epochs that the peer has finished, and enter its own as Trainer does from a checkpoint."""
        trainer, args, state = self.trainer, self.trainer.args, self.trainer.state
        epoch, updates = divmod(state.global_step, options["num_update_steps_per_epoch"])
        trainer.control.should_training_stop = state.global_step >= state.max_steps
        if options["epoch"] < epoch and not trainer.control.should_training_stop:
            return
        del trainer._run_epoch
        self._is_positioned = True
        if trainer.control.should_training_stop:
            return
        if self._where.evaluates:
            generators.load_state_dict(drawn)
            trainer._evaluate(options["trial"], options["ignore_keys_for_eval"], skip_scheduler=not state.global_step)
            drawn = generators.state_dict()
        if self._average and (set_epoch := getattr(loader := options["train_dataloader"], "set_epoch", None)):
            loader.set_epoch = lambda epoch: set_epoch(self._apart(epoch))
        batches = 0 if args.ignore_data_skip or self._average else updates * args.gradient_accumulation_steps
        options |= {"epochs_trained": epoch, "steps_trained_in_current_epoch": batches, "resume_from_checkpoint": ""}
        trainer._load_rng_state = lambda _: generators.load_state_dict(drawn)
        try:
            run_epoch(**options)
        finally:
            del trainer._load_rng_state
