"""The calls after which a script expects to find what other ranks have written."""

from __future__ import annotations

import inspect
import sys
from types import FrameType

from torch.distributed import distributed_c10d as c10d

# torch.distributed.checkpoint ends a save with these and no barrier, and scripts pass the path of a new file with them.
_OF_OBJECTS = {
    inspect.unwrap(function).__code__
    for function in (c10d.all_gather_object, c10d.gather_object, c10d.broadcast_object_list, c10d.scatter_object_list)
}
# From a group's method, through torch's decorators and its collective of tensors.
_DEPTH = 12


def is_meeting(kind: str, *, is_of_sizes: bool) -> bool:
    """Whether the call that this thread is making is a barrier, or the sizes that begin a collective of objects."""
    if kind not in ("all_gather", "broadcast", "scatter") or not is_of_sizes:
        return kind == "barrier"
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEPTH):
        if frame is None or frame.f_code in _OF_OBJECTS:
            return frame is not None
        frame = frame.f_back
    return False
