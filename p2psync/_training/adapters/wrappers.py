"""The optimizers and schedulers inside the wrappers of Accelerate, Fabric and Lightning."""

from __future__ import annotations

from typing import Any

_INNER = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "_FabricOptimizer": "optimizer",
    "LightningOptimizer": "optimizer",
}


def derives_from(subject: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(subject).__mro__)


def unwrapped(subject: Any) -> Any:
    for name, attribute in _INNER.items():
        if derives_from(subject, name):
            return unwrapped(getattr(subject, attribute))
    return subject
