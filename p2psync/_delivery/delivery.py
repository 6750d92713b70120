"""What a fetch does with a version: which part it asks for, and how that reaches the caller."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from p2psync._errors import LimitExceededError, ProtocolError, StateMismatchError
from p2psync._format import tree
from p2psync._format.slots import Slot, signature
from p2psync._staging import Stager, Streams
from p2psync._store.selection import Selection
from p2psync._text import printable

CPU = torch.device("cpu")


class Received:
    """Verified bytes. A blob is taken from the first of the selections that has it."""

    def __init__(self, parts: Sequence[tuple[Selection, memoryview]], stager: Stager, streams: Streams) -> None:
        self._parts = parts
        self._blobs = parts[0][0].manifest.blobs
        self._stager = stager
        self.streams = streams
        self._built: dict[Slot, Any] = {}

    def bytes_of(self, blob: int) -> memoryview:
        for selection, data in self._parts:
            if (start := selection.offsets.get(blob)) is not None:
                return data[start : start + self._blobs[blob].nbytes]
        return memoryview(b"")

    def _view(self, blob: int) -> torch.Tensor:
        """It has a storage of its own, so saving it saves no more than it."""
        dtype, shape, _, nbytes = self._blobs[blob]
        if not nbytes:
            return torch.empty(shape, dtype=dtype)
        flat = torch.frombuffer(self.bytes_of(blob), dtype=dtype)
        # Not `view`: that would leave it tied to `flat` in autograd's eyes.
        return flat if len(shape) == 1 else flat.resize_(shape)

    def value(self, slot: Slot, device: torch.device = CPU, *, copy: bool = False) -> Any:
        """Build a slot's value, once. On the CPU it shares these bytes, unless `copy` is set."""
        if slot not in self._built:
            view = (lambda blob: self._view(blob).clone()) if copy else self._view
            try:
                value = slot.build(view)
            except (RuntimeError, ValueError, TypeError, IndexError) as error:
                raise ProtocolError(f"the peer sent an invalid {slot.kind} ({printable(error)}).") from None
            if device != CPU and isinstance(value, torch.Tensor):
                with self.streams.activate(device):
                    value = slot.dress(value.detach().to(device))
            self._built[slot] = value
        return self._built[slot]

    def write(self, targets: Iterable[tuple[torch.Tensor, int]]) -> None:
        """Copy blobs into dense tensors."""
        left = list(targets)
        for selection, data in self._parts:
            offsets = selection.offsets
            self._stager.scatter(data, [(t, offsets[blob]) for t, blob in left if blob in offsets], self.streams)
            left = [(tensor, blob) for tensor, blob in left if blob not in offsets]


@dataclass
class Plan:
    """How one version will be delivered."""

    blobs: list[int]
    prepare: Callable[[Received], Callable[[], Any]]
    """Does all that can fail, and changes nothing of the caller's. What it returns delivers the state."""
    own: Sequence[tuple[torch.Tensor, int]] = field(default_factory=list)
    """The caller's tensors that may already hold a blob, each with the blob's number."""
    gpu: torch.device | None = None
    """Where the bytes are bound, if it pays to receive them in pinned memory."""


class Destination(Protocol):
    def plan(self, skeleton: Any) -> Plan:
        """Raises `StateMismatchError` if the state does not fit. No data has moved yet."""


def blobs_in(skeleton: Any) -> list[int]:
    return [blob for _, leaf in tree.leaves(skeleton) if isinstance(leaf, Slot) for blob in leaf.blobs]


def select(skeleton: Any, include: Sequence[str] | None) -> Any:
    if include is None:
        return skeleton
    for pattern in include:
        if tree.prune(skeleton, [pattern]) is tree.NOTHING:
            paths = [tree.show(path) for (path, _), _ in zip(tree.leaves(skeleton), range(4), strict=False)]
            raise StateMismatchError(
                f"the peer has no key that matches include={pattern!r}. Patterns match dotted paths, "
                f"and its first are: {', '.join(paths)}."
            )
    return tree.prune(skeleton, include)


def allocate(slot: Slot, device: torch.device, streams: Streams) -> torch.Tensor:
    assert isinstance(slot.dtype, torch.dtype)
    try:
        with streams.activate(device):
            return torch.empty(slot.shape, dtype=slot.dtype, device=device)
    except torch.OutOfMemoryError:
        raise LimitExceededError(
            f"{device} has no room for the state. Free some of its memory, or fetch with into= or to the CPU. "
            "What has arrived is kept."
        ) from None


class NewState:
    """Delivers a state as new values on one device."""

    def __init__(self, device: torch.device, include: Sequence[str] | None, earlier: object = None) -> None:
        """`earlier` is a state from an earlier fetch, whose tensors may spare the link some work."""
        self._device = device
        self._earlier = earlier
        self._include = include

    def plan(self, skeleton: Any) -> Plan:
        wanted = select(skeleton, self._include)
        gpu = self._device if self._device.type == "cuda" else None
        return Plan(blobs_in(wanted), functools.partial(self._prepare, wanted), self._own(wanted), gpu)

    def _own(self, skeleton: Any) -> list[tuple[torch.Tensor, int]]:
        if self._earlier is None:
            return []
        earlier = {path: leaf for path, leaf in tree.leaves(self._earlier) if isinstance(leaf, torch.Tensor)}
        return [
            (earlier[path], slot.blobs[0])
            for path, slot in tree.leaves(skeleton)
            if isinstance(slot, Slot) and slot.kind == "tensor"
            if path in earlier and signature(earlier[path]) == slot.signature
        ]

    def _prepare(self, skeleton: Any, received: Received) -> Callable[[], Any]:
        on_cpu = self._device == CPU
        placed: dict[int, torch.Tensor] = {}
        dressed: dict[Slot, torch.Tensor] = {}

        def build(_: tree.Path, leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            if on_cpu or leaf.kind != "tensor":
                return received.value(leaf, self._device, copy=not on_cpu)
            if leaf not in dressed:
                if leaf.blobs[0] not in placed:
                    placed[leaf.blobs[0]] = allocate(leaf, self._device, received.streams)
                dressed[leaf] = leaf.dress(placed[leaf.blobs[0]].detach())
            return dressed[leaf]

        state = tree.map_leaves(skeleton, build)
        received.write((tensor, blob) for blob, tensor in placed.items())
        return lambda: state
