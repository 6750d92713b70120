"""The shared state as one member holds it: merging rounds into it, and serving it to members that lack it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from blake3 import blake3

from p2psync._errors import NoStateError, ProtocolError
from p2psync._node.api import Patience, Position, Still
from p2psync._staging import Streams
from p2psync._training.averaging.history import Entry
from p2psync._training.averaging.messages import ID_BYTES, Mark
from p2psync._training.averaging.method import Method
from p2psync._training.averaging.method_messages import Change, in_range
from p2psync._training.averaging.method_settings import Averaging

# A larger state is hashed only every few rounds. A difference lasts, so it is found a little later.
_HASHED_PER_ROUND = 256 << 20


class Correction(NamedTuple):
    """What a round leaves for the training thread to add to its weights."""

    change: Change
    mark: Mark
    members: tuple[int, ...]
    sent_bytes: int
    received_bytes: int
    offered_at: float | None
    """None if this member had no offer in the round."""

    @property
    def size(self) -> int:
        return self.change.values.nbytes * (1 if self.change.positions is None else 3)


class Shared:
    """Hold `lock` for all but the members of a `LiveSource`. Nobody holds it while waiting for the network."""

    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        settings: Averaging,
        pin: Callable[[Patience], object],
    ) -> None:
        """`pin` is called before the state is served, and sees to it that there is one."""
        self.method, self._pin = Method(weights, settings), pin
        self.lock = threading.Lock()
        self.mark: Mark | None = None
        """None while the values mean nothing: this member lacks the state, or has been training alone."""
        self.buffers: list[torch.Tensor] = []
        self.final = b""
        """Once the state is the final model, with those buffers: the member that it comes from."""
        self.position = Position(0, 0)
        self.hashed_every = 1 + self.method.shared.nbytes // _HASHED_PER_ROUND

    def move_to(self, mark: Mark | None, *, is_jump: bool = True) -> None:
        self.mark, (_, changes, jumps) = mark, self.position
        self.position = Position(mark.round if mark else 0, (changes or 0) + 1, jumps + is_jump)

    def rebase(self) -> bool:
        """Take this member's own weights. Returns whether they are fit to be shared."""
        self.method.rebase()
        return in_range(self.method.shared.numpy())

    def merge(self, entry: Entry, mine: int | None) -> Change:
        """`mine` is the place of this member's offer."""
        change = self.method.merge(dict(enumerate(self.method.read(offer.payload) for offer in entry.offers)), mine)
        self.move_to(entry.mark, is_jump=False)
        return change

    def hash(self) -> bytes:
        return blake3(self.method.shared.numpy().view("u1").data).digest(ID_BYTES)

    def preview(self) -> object:
        return {"weights": self.method.shared, "buffers": self.buffers if self.final else []}

    @contextlib.contextmanager
    def hold_still(self, step: int | None, patience: Patience) -> Iterator[Still | None]:
        self._pin(patience)
        with patience.holding(self.lock, "merging a round"):
            if self.mark is None:
                raise NoStateError("it has no shared state itself just now")
            state = {"weights": self.method.shared, "buffers": self.buffers if self.final else []}
            yield Still(self.position, {**state, "mark": tuple(self.mark), "final": self.final}, Streams.capture())


def mark_in(state: Any) -> Mark:
    """Of a fetched state."""
    fields = state.get("mark")
    if not isinstance(fields, tuple) or tuple(map(type, fields)) != (int, bytes, int, int):
        raise ProtocolError("the peer sent a shared state that does not say which round it is of.")
    return Mark(*fields)
