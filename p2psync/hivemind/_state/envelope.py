"""An averager's state, `(metadata, tensors)`, on its way from one peer to another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from p2psync._delivery.delivery import Plan, Received, blobs_in
from p2psync._errors import NoStateError, ProtocolError, StateMismatchError
from p2psync._format.slots import Slot
from p2psync._staging import Stager, Streams
from p2psync._text import printable

FORMAT = 1

Spec = tuple[torch.dtype, tuple[int, ...]]
Write = tuple[torch.Tensor, int]
"""A tensor of ours, and the index of the peer's tensor that belongs in it."""


def wrap(
    metadata: bytes, tensors: Iterable[torch.Tensor], layout: list[str] | None = None, statistics: range = range(0)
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
    }


class Schema:
    """What a peer's state must be like. This one takes any."""

    gpu: torch.device | None = None
    """Where most of it is bound, if not for the CPU."""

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

    def likely_equal(self) -> list[Write]:
        """Our tensors that may hold the peer's bytes already, as frozen layers do."""
        return []


@dataclass(frozen=True)
class LoadedState:
    """A whole state, on the CPU."""

    metadata: Any
    tensors: list[torch.Tensor]
    stager: Stager
    streams: Streams
    received: Received | None = None
    slots: Sequence[Slot] = ()

    def write(self, writes: Iterable[Write]) -> None:
        """Copy into tensors on any device, through the stager, and convert dtypes on the way."""
        as_they_are = []
        for target, index in writes:
            source = self.tensors[index]
            if self.slots and source.dtype == target.dtype:
                as_they_are.append((target, self.slots[index].blobs[0]))
            elif target.numel():
                data = source.detach().to(target.dtype).contiguous().view(-1).view(torch.uint8)
                self.stager.scatter(data.numpy().data, [(target, 0)], self.streams)
        if self.received is not None:
            self.received.streams = self.streams
            self.received.write(as_they_are)


class Unwrapping:
    """The destination of a fetch: it holds each donor's manifest against an expectation, and gives an `LoadedState`."""

    def __init__(self, expectation: Schema, stager: Stager, on_refusal: Callable[[], object]) -> None:
        self._expectation = expectation
        self._stager = stager
        self._on_refusal = on_refusal

    def plan(self, skeleton: Any) -> Plan:
        data, layout, slots = _unwrap(skeleton)
        metadata = self._expectation.read_metadata(data)
        try:
            self._expectation.check(metadata, layout, [(slot.dtype, slot.shape) for slot in slots])
        except (StateMismatchError, NoStateError):
            self._on_refusal()
            raise
        own = [(tensor, slots[index]) for tensor, index in self._expectation.likely_equal()]

        def prepare(received: Received) -> Callable[[], LoadedState]:
            tensors = [received.value(slot) for slot in slots]
            return lambda: LoadedState(metadata, tensors, self._stager, received.streams, received, slots)

        return Plan(
            blobs_in(slots),
            prepare,
            own=[(tensor, slot.blobs[0]) for tensor, slot in own if tensor.dtype == slot.dtype],
            gpu=self._expectation.gpu,
        )


def _unwrap(skeleton: Any) -> tuple[bytes, list[str] | None, list[Any]]:
    try:
        if skeleton["format"] != FORMAT:
            raise ProtocolError("the peer sent its state in a later format. Upgrade p2psync.")
        layout, statistics = skeleton["layout"], skeleton["optimizer"]["state"]
        slots = [statistics.get(index, slot) for index, slot in enumerate(skeleton["tensors"])]
        dense = all(isinstance(slot, Slot) and slot.kind == "tensor" for slot in slots)
        if dense and (layout is None or (type(layout) is list and all(type(name) is str for name in layout))):
            return skeleton["metadata"].encode("latin-1"), layout, slots
    except (LookupError, TypeError, AttributeError, UnicodeError):
        pass
    raise ProtocolError("the peer sent something other than metadata and dense tensors.")
