"""Two names that lightning-hivemind imports, and that Lightning no longer has."""

from __future__ import annotations

import importlib.util
import sys

from torch.optim import lr_scheduler


class _Supplier:
    """Finds no module. It waits for the strategy's import, so that other programs do not import Lightning for it."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "lightning_hivemind.strategy":
            package = "lightning.fabric" if importlib.util.find_spec("lightning") else "lightning_fabric"
            names = vars(importlib.import_module(f"{package}.utilities.types"))
            names.setdefault("LRScheduler", lr_scheduler.LRScheduler)
            names.setdefault("ReduceLROnPlateau", lr_scheduler.ReduceLROnPlateau)


_SUPPLIER = _Supplier()


def supply_lightning_names() -> None:
    if _SUPPLIER not in sys.meta_path and importlib.util.find_spec("lightning_hivemind"):
        sys.meta_path.insert(0, _SUPPLIER)
