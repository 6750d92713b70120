"""For frameworks that build hivemind's classes themselves."""

from __future__ import annotations

import importlib

from p2psync._options import NodeOptions, Settings
from p2psync.hivemind import _averager
from p2psync.hivemind._optimizer import Optimizer
from p2psync.hivemind._state_averager import TrainingStateAverager

_EXPORTED_BY = {
    Optimizer: ("hivemind", "hivemind.optim", "hivemind.optim.optimizer"),
    TrainingStateAverager: ("hivemind.optim.state_averager",),
    _averager.DecentralizedAverager: ("hivemind", "hivemind.averaging", "hivemind.averaging.averager"),
}


def install(*, node_options: NodeOptions | None = None) -> None:
    """Make `hivemind.Optimizer` and the two averagers stand for p2psync's classes, in this process.

    Call it before any `from hivemind import Optimizer`, which keeps the class that it found.

    Args:
        node_options: Options of `p2psync.Node` for every optimizer and averager that is built from now on.
            Their own `node_options` take precedence.
    """
    Settings(**node_options or {})
    _averager.default_options = node_options.copy() if node_options else {}
    for replacement, modules in _EXPORTED_BY.items():
        for module in modules:
            setattr(importlib.import_module(module), replacement.__name__, replacement)
