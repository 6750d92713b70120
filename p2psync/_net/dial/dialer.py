"""What a fetch needs of the network, and racing the ways to provide it."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Protocol

import trio

from p2psync._errors import Blame, NotAuthorizedError, SyncError, combine, ungrouped
from p2psync._net.connection import C
from p2psync._net.lane import Lane
from p2psync._wire.ticket import Ticket

# The head start that each attempt has on the next, as in Happy Eyeballs (RFC 8305).
STAGGER_S = 0.25

Spares = Callable[[float, bool], int]
"""How many more lanes will be asked for, given the first one's round trip and whether it runs BBR."""


class Dialer(Protocol):
    """A way to one peer."""

    @property
    def label(self) -> str:
        """Names the peer until a handshake has."""

    @property
    def ticket(self) -> Ticket | None:
        """If it always dials the same one."""

    async def dial(self, spares: Spares | None = None) -> Lane:
        """Open one more lane, or raise a `SyncError` that says why not."""

    def has_better_than(self, lane: Lane) -> bool:
        """Whether `dial` would now give a lane on a better path, which should then replace this one."""

    def most_lanes_like(self, lane: Lane) -> float:
        """How many its path can have, as far as is known."""

    def note_silence(self, lane: Lane) -> None:
        """This lane owes data and brings none, so its path may have died."""

    def close(self) -> None:
        """No more lanes will be asked for, for now."""


class KeyRefusedError(NotAuthorizedError):
    """The very node that the ticket names has refused its key, so no other way to it is worth waiting for."""


@contextlib.contextmanager
def labelled(way: str) -> Iterator[None]:
    """Put the name of the way that was tried before the text of its failure."""
    try:
        yield
    except SyncError as error:
        if error.blame is not Blame.LOCAL:
            error.args = (f"{way}: {error}",)
        raise


async def race(
    attempts: Sequence[Callable[[], Awaitable[C]]],
    *,
    stagger: float = STAGGER_S,
    heading: str = "no address of the peer worked",
) -> C:
    """The first to open. Each attempt starts when the one before has failed or had its head start."""
    opened: list[C] = []
    errors: dict[int, SyncError] = {}

    async def run(index: int, failed: trio.Event) -> None:
        try:
            opened.append(await attempts[index]())
            nursery.cancel_scope.cancel()
        except KeyRefusedError:
            raise
        except SyncError as error:
            errors[index] = error
            failed.set()

    try:
        with ungrouped():
            async with trio.open_nursery() as nursery:
                for index in range(len(attempts)):
                    nursery.start_soon(run, index, failed := trio.Event())
                    with trio.move_on_after(stagger):
                        await failed.wait()
        if not opened:
            failures = [errors[index] for index in sorted(errors)]
            # What this machine lacks comes first: the attempt that it spoiled might have worked.
            raise combine([error for error in failures if error.blame is Blame.LOCAL] or failures, heading)
        return opened.pop(0)
    finally:
        for loser in opened:
            loser.close()
