"""The destination of a fetch that names none. It needs torch only if the state proves to have a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from p2psync import _torch
from p2psync._delivery.mismatch import included
from p2psync._delivery.plan import Destination, WritePlan, blobs_in
from p2psync._delivery.received import Received
from p2psync._format import tree
from p2psync._format.slots import Slot


class HostState:
    """Delivers a state as new values on the CPU."""

    def __init__(self, include: Sequence[str] | None = None, earlier: object = None) -> None:
        """The arguments are those of `NewState`."""
        self._include = include
        self._earlier = earlier

    def _with_tensors(self) -> Destination:
        _torch.require("fetching tensors")
        from p2psync._delivery.destinations import CPU, NewState

        return NewState(CPU, self._include, self._earlier)

    def plan(self, skeleton: Any) -> WritePlan:
        if _torch.in_use():
            return self._with_tensors().plan(skeleton)
        wanted = included(skeleton, self._include)
        if any(isinstance(leaf, Slot) and leaf.is_tensor for _, leaf in tree.objects(wanted)):
            return self._with_tensors().plan(skeleton)

        def prepare(received: Received) -> Callable[..., Any]:
            state = tree.map_objects(wanted, lambda _, s: received.value(s) if isinstance(s, Slot) else s)
            return lambda **_: state

        return WritePlan(blobs_in(wanted), prepare)
