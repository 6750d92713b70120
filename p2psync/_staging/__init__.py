"""Moves bytes between tensors, on any device, and flat host buffers."""

from p2psync._native import ALIGNMENT
from p2psync._staging.cuda import Pin
from p2psync._staging.stager import Stager, Waited, half_written
from p2psync._staging.streams import Streams
from p2psync._staging.table import Placements

__all__ = ["ALIGNMENT", "Pin", "Placements", "Stager", "Streams", "Waited", "half_written"]
