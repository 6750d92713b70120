"""Moves bytes between tensors, on any device, and flat host buffers."""

from p2psync._native import ALIGNMENT
from p2psync._staging.placements import Pin, Placements, Waited, half_written
from p2psync._staging.pool import Pool
from p2psync._staging.stager import Stager
from p2psync._staging.streams import Streams

__all__ = ["ALIGNMENT", "Pin", "Placements", "Pool", "Stager", "Streams", "Waited", "half_written"]
