"""For frameworks that build hivemind's classes themselves."""

from __future__ import annotations

import importlib

from p2psync._options import NodeOptions, Settings, checked_flag
from p2psync.hivemind import _averager, _optimizer
from p2psync.hivemind._gradients import GradientAverager, PowerSGDGradientAverager, TrainingAverager
from p2psync.hivemind._libp2p.circuits import use_circuits
from p2psync.hivemind._lightning import supply_lightning_names
from p2psync.hivemind._state.extra import ExtraStateOption, checked_option
from p2psync.hivemind._state_averager import TrainingStateAverager

_EXPORTED_BY = {
    _optimizer.Optimizer: ("hivemind", "hivemind.optim", "hivemind.optim.optimizer"),
    TrainingStateAverager: ("hivemind.optim.state_averager",),
    _averager.DecentralizedAverager: ("hivemind", "hivemind.averaging", "hivemind.averaging.averager"),
    GradientAverager: ("hivemind.optim.grad_averager",),
    PowerSGDGradientAverager: ("hivemind.optim.power_sgd_averager",),
    TrainingAverager: ("hivemind", "hivemind.optim", "hivemind.optim.training_averager"),
}


def install(
    *, node_options: NodeOptions | None = None, behind_nat: bool = False, extra_state: ExtraStateOption = None
) -> None:
    """Make `hivemind.Optimizer` and hivemind's averagers stand for p2psync's classes, in this process.

    Call it before any `from hivemind import Optimizer`, which keeps the class that it found, and before importing
    `lightning_hivemind`, which it lets import under a recent Lightning. The arguments hold for whatever is built from
    now on, unless that is given its own. A later call replaces all three.

    Args:
        node_options: Options of `p2psync.Node`, for every optimizer and averager.
        behind_nat: Make every `hivemind.DHT` reachable through its `initial_peers`, best those that
            `p2psync relay --hivemind` prints.
        extra_state: The `extra_state` of every `Optimizer`.
    """
    Settings(**node_options or {})
    checked_flag("behind_nat", behind_nat)
    _optimizer.default_extra_state = checked_option(extra_state)
    _averager.default_options = node_options.copy() if node_options else {}
    use_circuits(behind_nat)
    supply_lightning_names()
    for replacement, modules in _EXPORTED_BY.items():
        for module in modules:
            setattr(importlib.import_module(module), replacement.__name__, replacement)
