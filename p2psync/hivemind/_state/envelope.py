"""An averager's state, `(metadata, tensors)`, on its way from one peer to another."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from p2psync._delivery.plan import WritePlan
from p2psync._delivery.writes import plan_writes
from p2psync._errors import NoStateError, ProtocolError, StateMismatchError
from p2psync._format.slots import Slot
from p2psync._format.torch_dtypes import as_torch
from p2psync._node.api import Patience
from p2psync._staging import Streams
from p2psync._text import printable

FORMAT = 1

Spec = tuple[torch.dtype, tuple[int, ...]]
Incoming = Slot | torch.Tensor
"""One of a peer's tensors. That of a stock peer is here already."""


def wrap(
    metadata: bytes,
    tensors: Iterable[torch.Tensor],
    layout: list[str] | None = None,
    statistics: range = range(0),
    extra: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """What a donor publishes.

    `layout` names the optimizer's entries. The tensors at `statistics` are set apart in the shape of an
    optimizer's state_dict, by which catching up knows them.
    """
    plain = [t.detach().as_subclass(torch.Tensor).requires_grad_(t.requires_grad) for t in tensors]
    return {
        "format": FORMAT,
        "metadata": metadata.decode("latin-1"),  # text stays in the manifest, to be checked before data moves
        "layout": layout,
        "tensors": [None if index in statistics else tensor for index, tensor in enumerate(plain)],
        "optimizer": {"param_groups": None, "state": {i: t for i, t in enumerate(plain) if i in statistics}},
        "extra": dict(extra or {}),
    }


class Schema:
    """What a peer's state must be like, and what becomes of it. This one takes any, and returns it."""

    def __init__(self, serializer: Any, own: Sequence[torch.Tensor], *, custom: bool = False) -> None:
        """`own` are the tensors that this peer would send, unless its `get_current_state` is `custom`."""
        self._custom = custom
        self._serializer = serializer
        self.tensors = list(own)
        self.likely_bytes = sum(tensor.nbytes for tensor in own)

    def read_metadata(self, data: bytes) -> Any:
        try:
            return self._serializer.loads(data)
        except Exception as error:  # the serializer and its extension types are the user's
            raise ProtocolError(f"the peer sent metadata that cannot be read ({printable(error)}).") from None

    def check(self, metadata: Any, layout: list[str] | None, specs: Sequence[Spec]) -> None:
        """Raise a `SyncError` unless a whole state fits. Only p2psync peers give a `layout`."""

    def check_metadata(self, metadata: Any) -> None:
        """A stock peer tells no more than this before it sends data."""

    def check_tensor(self, index: int, spec: Spec) -> None:
        """A stock peer tells this with the first bytes of each tensor."""

    def is_complete(self, specs: Sequence[Spec]) -> bool | None:
        """Whether a stock peer's stream, which ends unmarked, can have ended here. None if there is no telling."""
        own = [tuple(tensor.shape) for tensor in self.tensors]
        is_prefix = len(specs) < len(own) and [shape for _, shape in specs] == own[: len(specs)]
        return False if is_prefix and not self._custom else None

    def epoch_in(self, metadata: Any) -> int:
        """Of metadata that has been checked."""
        return 0

    def plan(self, metadata: Any, tensors: Sequence[Incoming], extra: Mapping[str, Any] | None) -> WritePlan:
        """Of a state that has been checked. The commit gives what `load_state_from_peers` returns.

        `extra` is None from a stock peer, which cannot send any.
        """
        return plan_writes(list(tensors), finish=lambda values: (metadata, values))

    def committing(self, patience: Patience) -> contextlib.AbstractContextManager[object]:
        """Surrounds the commit."""
        return contextlib.nullcontext()


class Unwrapping:
    """The destination of a fetch: it holds each donor's manifest against a schema."""

    def __init__(self, schema: Schema, streams: Streams) -> None:
        """`streams` are those of the thread that asked for the load."""
        self._schema = schema
        self._streams = streams
        self.refusals = 0

    def plan(self, skeleton: Any) -> WritePlan:
        data, layout, slots, extra = _unwrap(skeleton)
        metadata = self._schema.read_metadata(data)
        try:
            self._schema.check(metadata, layout, [(as_torch(slot.dtype), slot.shape) for slot in slots])
            plan = self._schema.plan(metadata, slots, extra)
        except (StateMismatchError, NoStateError):
            self.refusals += 1
            raise
        return dataclasses.replace(
            plan, prepare=lambda received: functools.partial(plan.prepare(received), streams=self._streams)
        )


def _unwrap(skeleton: Any) -> tuple[bytes, list[str] | None, list[Any], dict[str, Any]]:
    try:
        if skeleton["format"] != FORMAT:
            raise ProtocolError("the peer sent its state in a later format. Upgrade p2psync.")
        layout, statistics = skeleton["layout"], skeleton["optimizer"]["state"]
        slots = [statistics.get(index, slot) for index, slot in enumerate(skeleton["tensors"])]
        dense = all(isinstance(slot, Slot) and slot.kind == "tensor" for slot in slots)
        extra = skeleton["extra"]
        if (
            dense
            and type(extra) is dict
            and (layout is None or (type(layout) is list and all(type(name) is str for name in layout)))
        ):
            return skeleton["metadata"].encode("latin-1"), layout, slots, extra
    except (LookupError, TypeError, AttributeError, UnicodeError):
        pass
    raise ProtocolError("the peer sent something other than metadata and dense tensors.")
