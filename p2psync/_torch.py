"""The core's one view of torch, which takes seconds to import and which a storage box does not have.

Modules that compute with tensors import torch as usual. The others only pass tensors along, name their types from
here, and import one of the former where they meet a tensor. `pyproject.toml` lists each such place.
"""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from typing import TYPE_CHECKING, Any

from p2psync._errors import Blame, SyncError

__all__ = ["INSTALL", "Device", "Tensor", "expect", "in_use", "require"]

if TYPE_CHECKING:
    from torch import Tensor
    from torch import device as Device
else:
    Tensor = Device = Any

INSTALL = "Install it with: pip install torch"
_OLDEST = [2, 6]  # as in pyproject.toml, where it is only an extra


def in_use() -> Any:
    """Torch, if this process has imported it. If not, None, and there can be no tensor."""
    return sys.modules.get("torch") and importlib.import_module("torch")  # which waits if it is half imported


def expect() -> None:
    """Import torch if it is there, before work in the background that may meet a tensor.

    There, the import could meet the program's own, or a fork.
    """
    with contextlib.suppress(SyncError):
        require("")


def require(purpose: str) -> None:
    """Import torch, or say that `purpose`, such as "converting a checkpoint", needs it."""
    try:
        version = importlib.import_module("torch").__version__
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise SyncError(f"{purpose} needs PyTorch, which is not installed. {INSTALL}", blame=Blame.LOCAL) from None
    if [int(number) for number in re.findall(r"\d+", version)[:2]] < _OLDEST:
        raise SyncError(
            f"p2psync needs PyTorch {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {version}. "
            "Upgrade it with: pip install --upgrade torch",
            blame=Blame.LOCAL,
        )
