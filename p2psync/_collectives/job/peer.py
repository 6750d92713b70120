"""Another machine of the job, and the channel to it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import trio

from p2psync._backoff import Backoff
from p2psync._channel import Channel, Slot, new_buffer
from p2psync._channel.pool import LanePool
from p2psync._collectives.job import messages
from p2psync._collectives.job.messages import MAX_CONTROL, Control
from p2psync._errors import (
    NoStateError,
    NotAuthorizedError,
    ProtocolError,
    StalledError,
    SyncError,
    UnreachableError,
    naming,
)
from p2psync._net.dial.dialer import Dialer
from p2psync._options import Settings
from p2psync._threads import Stop
from p2psync._wire.messages import Open

_RETRY_S = 0.3


class Peer:
    """Its callbacks are called on the lanes' threads, but for `on_error`, which any thread may call."""

    def __init__(
        self,
        service: str,
        settings: Settings,
        pace: Callable[[int, Stop], int] | None,
        on_control: Callable[[Peer, Control], object],
        on_chunk: Callable[[Peer, bytes, int], Slot | None],
        on_error: Callable[[Peer, Exception], None],
    ) -> None:
        self.channel = Channel(self._accept, settings, pace, opening=[Open(service)])
        self.place, self.label = -1, "a machine"
        self.is_ready = self.has_left = self.has_compared = False
        self._stall_timeout = settings.stall_timeout
        self._on_control, self._on_chunk, self._on_error = on_control, on_chunk, on_error
        self._fault: SyncError | None = None

    async def run(self, dialer: Dialer | None) -> None:
        """Until cancelled. With no dialer, it is the other machine that dials."""
        # The pulse uses the dialer too, for as long as the job lasts.
        with contextlib.closing(dialer) if dialer else contextlib.nullcontext():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.channel.run)
                if dialer is not None:
                    await self._dial(dialer)

    async def _dial(self, dialer: Dialer) -> None:
        channel, pool, backoff = self.channel, LanePool(dialer, self.channel), Backoff(_RETRY_S / 10, _RETRY_S)
        while not self.has_left:
            try:
                await pool.run(lambda: not channel.has_peer)
            except UnreachableError as error:
                self._fault = error
            except (NoStateError, NotAuthorizedError) as error:  # its keys end with its job
                if channel.has_peer or isinstance(error, NotAuthorizedError):
                    return self._on_error(self, UnreachableError("the peer has stopped, or has started afresh."))
                self._fault = SyncError("its node answers, but is not in this job.")  # or not yet
            except SyncError as error:
                return self._on_error(self, error)
            await trio.sleep(backoff.next())

    @property
    def is_gone(self) -> bool:
        return self.has_left or self.channel.quiet >= self._stall_timeout

    def silence(self) -> SyncError | None:
        """The error to give it up with, if it has been silent for too long."""
        # In this order, since its first answer may come in between.
        has_answered, quiet, limit = self.channel.has_peer, self.channel.quiet, self._stall_timeout
        if self.has_left or quiet < limit:
            return None
        if has_answered:
            return StalledError(
                f"{self.label} has not answered for {limit:g} s. It has died, or has lost its network. To outlast a "
                "longer outage, raise stall_timeout (--stall-timeout) on every machine."
            )
        if self._fault is not None:
            return UnreachableError(f"cannot reach {self.label}. Its job may have ended, or else: {self._fault}")
        # The first dial may only now be timing out, and will say why.
        return UnreachableError(f"no connection with {self.label} could be made.") if quiet >= 2 * limit else None

    def tell(self, message: Control, on_delivered: Callable[[], object] | None = None) -> None:
        if not self.has_left:
            self.channel.send(messages.CONTROL, messages.encode(message), urgent=True, on_delivered=on_delivered)

    async def flush(self) -> None:
        """Until it has dealt with all that was sent, or is gone."""
        while not (self.channel.outbox.is_empty or self.is_gone):
            with trio.move_on_after(_RETRY_S / 10):
                await self.channel.flush()

    def _accept(self, head: bytes, size: int) -> Slot | None:
        with self._reporting():
            if head.startswith(messages.CHUNK):
                slot = self._on_chunk(self, head, size)
                return slot and Slot(slot.buffer, functools.partial(self._guarded, slot.on_filled))
            if head != messages.CONTROL or size > MAX_CONTROL:
                raise ProtocolError("the peer sent a message of an unknown kind, or one that is too long.")
            buffer = new_buffer(size)
            return Slot(buffer, lambda: self._guarded(lambda: self._on_control(self, messages.decode(buffer))))
        return None

    def _guarded(self, work: Callable[[], object]) -> None:
        with self._reporting():
            work()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        """To break the lane would only have the message sent again."""
        try:
            yield
        except Exception as error:
            self._on_error(self, error)

    def explain(self, error: Exception) -> SyncError:
        if isinstance(error, SyncError):
            return naming(self.label, error)
        return SyncError(f"what {self.label} sent could not be handled: {error!r}")
