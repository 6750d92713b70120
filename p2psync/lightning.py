"""Serve a Lightning `Trainer`, and join another: `attach(trainer, node, join=ticket)` before `trainer.fit()`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from p2psync._node.api import ProgressOption
from p2psync._node.blocking import Node
from p2psync._options import DEFAULT_NAME
from p2psync._training.adapters.attachment import Attachment, check_release
from p2psync._training.adapters.lightning_feed import Feed
from p2psync._training.adapters.lightning_hooks import Hooks
from p2psync._training.adapters.lightning_parts import further_objects
from p2psync._training.adapters.wrappers import derives_from
from p2psync._training.averaging.method_settings import Averaging
from p2psync._training.part import Stateful

__all__ = ["attach"]

_PACKAGES = {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch-lightning"}  # and their names for pip
# As training ends, each would put its own average of this member's weights in place of the merged model.
_REPLACING_CALLBACKS = ("WeightAveraging", "StochasticWeightAveraging")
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
    kind = type("P2PSync", (Hooks, package.Callback), {})
    callback: Hooks = kind(node, join, extra, trainable_only, name, timeout, progress, average)
    callback._check_ahead(trainer.callbacks, further_objects(trainer))  # the module comes only with `fit`
    callback._feed, callback._version = Feed(trainer), package.__version__
    trainer.callbacks.insert(0, callback)  # first, so that the block opens before the others change anything
    return callback
