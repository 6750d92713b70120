"""Moves bytes between tensors, on any device, and flat host buffers."""

from p2psync._native import ALIGNMENT
from p2psync._staging.stager import Stager
from p2psync._staging.streams import Streams
from p2psync._staging.table import Placements

__all__ = ["ALIGNMENT", "Placements", "Stager", "Streams"]
