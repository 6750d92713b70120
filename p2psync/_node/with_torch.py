"""The parts of a node that take torch. Importing this imports them all."""

from __future__ import annotations

import torch

from p2psync._delivery.destinations import InPlace, NewState
from p2psync._delivery.reshard import Resharding
from p2psync._fetch.compare import Comparison
from p2psync._staging.copier import Copier

__all__ = ["Comparison", "Copier", "InPlace", "NewState", "Resharding", "usable_device"]


def usable_device(device: torch.device | str | int) -> torch.device:
    """This also turns "cuda" into the calling thread's current device."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device={device!r} cannot be used: {str(error).splitlines()[0]}") from None
