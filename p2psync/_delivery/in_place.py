"""Earlier names."""

from p2psync._delivery.destinations import InPlace
from p2psync._delivery.mismatch import describe, mismatch

__all__ = ["InPlace", "describe", "mismatch"]
