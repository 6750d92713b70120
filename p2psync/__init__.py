"""Stream PyTorch state between peers: exact, encrypted, resumable and fast."""

import importlib
from typing import TYPE_CHECKING

from p2psync import _torch
from p2psync._errors import (
    LimitExceededError,
    NoStateError,
    NotAuthorizedError,
    ProtocolError,
    StalledError,
    StateMismatchError,
    SyncError,
    UnreachableError,
    UnsupportedValueError,
)
from p2psync._report import Fetched, Progress, Report, Source

# These import trio and the whole transport, which `p2psync --help` has no use for.
_LAZY = {
    "AsyncNode": "_node.async_node",
    "Averaging": "_training.averaging.method_settings",
    "Node": "_node.blocking",
    "TrainingSync": "_training",
    "open_node": "_node.async_node",
}

if TYPE_CHECKING:
    from p2psync._node.async_node import AsyncNode, open_node
    from p2psync._node.blocking import Node
    from p2psync._training import TrainingSync
    from p2psync._training.averaging.method_settings import Averaging
else:

    def __getattr__(name):
        if name in ("lightning", "transformers"):
            return importlib.import_module(f"p2psync.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'p2psync' has no attribute {name!r}")
        if name in ("Averaging", "TrainingSync"):
            _torch.require(name)
        return getattr(importlib.import_module(f"p2psync.{_LAZY[name]}"), name)

    def __dir__():
        return __all__


__all__ = [
    "AsyncNode",
    "Averaging",
    "Fetched",
    "LimitExceededError",
    "NoStateError",
    "Node",
    "NotAuthorizedError",
    "Progress",
    "ProtocolError",
    "Report",
    "Source",
    "StalledError",
    "StateMismatchError",
    "SyncError",
    "TrainingSync",
    "UnreachableError",
    "UnsupportedValueError",
    "open_node",
]
