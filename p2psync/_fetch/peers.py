"""The peers that a caller named, and the choice between them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import trio

from p2psync._errors import SyncError, combine
from p2psync._lanes.remote_peer import RemotePeer
from p2psync._net.dial.dialer import Dialer
from p2psync._report import Source

# Once one peer has told its step, the others get this long, so that a dead address costs no timeout.
_STRAGGLER_S = 2.0


class Peers:
    def __init__(self, dialers: Sequence[Dialer], name: str, stall_timeout: float) -> None:
        self.name = name
        self.position: Callable[[], str] = lambda: "0 B"
        """Says how far the fetch has come, for errors."""
        self._stall_timeout = stall_timeout
        self.named = [self._donor(dialer) for dialer in dialers]
        self.introduced: list[RemotePeer] = []
        """Other receivers. They may bring chunks, but never a manifest."""

    def _donor(self, dialer: Dialer) -> RemotePeer:
        donor = RemotePeer(dialer, self.name, self._stall_timeout, lambda: self.position())
        donor.is_dispensable = lambda: donor in self.introduced or self._has_stand_in(donor)
        return donor

    def introduce(self, dialer: Dialer) -> RemotePeer:
        self.introduced.append(self._donor(dialer))
        return self.introduced[-1]

    @property
    def everyone(self) -> list[RemotePeer]:
        return self.named + self.introduced

    @property
    def wire_bytes(self) -> int:
        return sum(donor.lanes.wire_bytes for donor in self.everyone)

    def sources(self) -> tuple[Source, ...]:
        return tuple(
            Source(
                peer=d.label,
                wire_bytes=d.lanes.wire_bytes,
                path=d.lanes.path,
                error=str(d.failure) if d.failure else None,
            )
            for d in self.everyone
            if d.lanes.path is not None
        )

    def _has_stand_in(self, donor: RemotePeer) -> bool:
        """Whether another peer is sound and at least as far on, so that this one need not be waited for."""
        return donor.step is not None and any(
            other is not donor and other.failure is None and other.step is not None and other.step >= donor.step
            for other in self.named
        )

    def failure(self) -> SyncError:
        return combine([donor.failure for donor in self.named if donor.failure], "no peer could serve the state")

    async def choose(self, step: int | None) -> RemotePeer:
        """Like `survey`, but a lone candidate is not asked."""
        candidates = [donor for donor in self.named if donor.failure is None]
        return candidates[0] if len(candidates) == 1 else (await self.survey(step))[0]

    async def survey(self, step: int | None) -> tuple[RemotePeer, int]:
        """The peer with the highest step, and the first of those. Raises when all have failed."""
        candidates = [donor for donor in self.named if donor.failure is None]
        steps: dict[RemotePeer, int] = {}

        async def peek(donor: RemotePeer) -> None:
            with donor.failing():
                steps[donor] = await donor.peek(step)
                scope = nursery.cancel_scope
                scope.deadline = min(scope.deadline, trio.current_time() + _STRAGGLER_S)

        async with trio.open_nursery() as nursery:
            for donor in candidates:
                nursery.start_soon(peek, donor)
        if not steps:
            raise self.failure()
        return max(((donor, steps[donor]) for donor in candidates if donor in steps), key=lambda pair: pair[1])

    def release(self, *, keep: bool) -> None:
        for donor in self.named:
            donor.release(keep=keep)

    def start_afresh(self) -> None:
        self.introduced.clear()
        for donor in self.named:
            donor.start_afresh()

    def close(self, *, done: bool) -> None:
        for donor in self.named:
            donor.close(done=done)
