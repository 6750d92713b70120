"""What lightning-hivemind needs: two names that Lightning no longer has, and a load that steps its schedulers."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import Any

from torch.optim import lr_scheduler

_STRATEGY = "lightning_hivemind.strategy"


class _Supplier:
    """Finds no module. It waits for the strategy's import, so that other programs do not import Lightning for it."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == _STRATEGY:
            package = "lightning.fabric" if importlib.util.find_spec("lightning") else "lightning_fabric"
            names = vars(importlib.import_module(f"{package}.utilities.types"))
            names.setdefault("LRScheduler", lr_scheduler.LRScheduler)
            names.setdefault("ReduceLROnPlateau", lr_scheduler.ReduceLROnPlateau)


_SUPPLIER = _Supplier()


def supply_lightning_names() -> None:
    if _SUPPLIER not in sys.meta_path and importlib.util.find_spec("lightning_hivemind"):
        sys.meta_path.insert(0, _SUPPLIER)


def notice_lightning_schedulers() -> None:
    """The strategy keeps its schedulers from hivemind. Have each that it wraps from now on tell the state averager."""
    if wrapper := getattr(sys.modules.get(_STRATEGY), "HiveMindScheduler", None):
        _make_known(wrapper)


@functools.cache
def _make_known(wrapper: Any) -> None:
    stock = wrapper.__init__

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        getattr(self.optimizer.state_averager, "_lightning_schedulers", []).append(self)

    wrapper.__init__ = init
