"""A shared folder's messages on a lane. The end that dialled hears of the other's folder, and asks for its files."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator

import trio

from p2psync._errors import NoStateError, ProtocolError, UnreachableError
from p2psync._group import Group
from p2psync._net.lane import LANE_FAULTS, SEND_BUFFER, Lane, explain_fault, scratch, sealed_size
from p2psync._tasks import race
from p2psync._text import printable
from p2psync._wire.messages import NO_SERVICE, Data, Failure, Open, Unknown
from p2psync.distributed._share import messages
from p2psync.distributed._share.index import Id, Index, Version
from p2psync.distributed._share.messages import (
    BATCH,
    MAX_FRAME,
    MAX_VERSIONS,
    Changes,
    Message,
    Offered,
    Refused,
    Status,
    Want,
    Watch,
)

# An end that has nothing to say says so this often. A lane that is silent for several times as long is replaced.
PULSE_S, _PATIENCE_S = 2.0, 10.0


class Talk:
    def __init__(self, lane: Lane) -> None:
        self._lane, self._buffer, self._sending = lane, scratch(SEND_BUFFER), trio.Lock()
        lane.patience, lane.pace = _PATIENCE_S, None

    async def send(self, *batch: Message) -> None:
        def write() -> None:
            for data in map(messages.encode, batch):
                lend = functools.partial(_part_of, memoryview(data))
                self._lane.send_with_payload(Data(count=len(data)), lend, range(len(data)), self._buffer)

        async with self._sending:
            await self._lane.run(write)

    async def receive(self) -> Message:
        def read() -> Message:
            if not isinstance(head := self._lane.receive(), Data) or not 0 < head.count <= MAX_FRAME:
                raise ProtocolError("the peer sent a message out of turn, or one that is too long.")
            records = self._lane.receive_payload(head.count, memoryview(bytearray(sealed_size(head.count))))
            self._lane.decrypt(records, data := memoryview(bytearray(head.count)))
            return messages.decode(data)

        while isinstance(message := await self._lane.run(read), Unknown):
            pass
        return message

    async def pulse(self) -> None:
        """Until cancelled, and only between two sends."""
        while True:
            await trio.sleep(PULSE_S)
            with trio.CancelScope(shield=True):
                await self.send(Unknown())

    async def tell(self, latest: Callable[[], tuple[Status, Index]], changed: Callable[[], Awaitable[None]]) -> None:
        """Send each new status, with what has changed in its index, until the lane breaks."""
        told, known = None, Index()
        while True:
            if latest()[0] == told:
                with trio.move_on_after(PULSE_S) as scope:
                    while latest()[0] == told:
                        await changed()
                if scope.cancelled_caught:
                    await self.send(Unknown())
                    continue
            told, index = latest()
            await self.send(*_changes(known, index), told)
            known = index


class Watcher:
    """The end that dialled."""

    def __init__(self, talk: Talk) -> None:
        self._talk, self._heard, self._is_asking = talk, Index(), False
        self._ask, self._wants = trio.open_memory_channel[Want](1)
        self._answer, self._answers = trio.open_memory_channel[Offered | Refused](1)

    async def run(self, note: Callable[[Status, Index], object]) -> None:
        """Until the lane breaks. Raises `NoStateError` if the peer refuses to be watched."""

        async def listen() -> None:
            while True:
                note(await self._hear(), self._heard)

        with self._wants, self._answer:
            await race(listen, self._speak)

    async def ask(self, versions: Iterable[Version]) -> Offered:
        """One at a time. Cancel it only together with `run`."""
        try:
            self._ask.send_nowait(Want(messages.encode_versions(versions)))
            answer = await self._answers.receive()
        except (trio.BrokenResourceError, trio.EndOfChannel):
            raise UnreachableError("the connection to it has broken.") from None
        if isinstance(answer, Refused):
            raise NoStateError(printable(answer.reason, 200))
        return answer

    async def _speak(self) -> None:
        while True:
            message: Message = Unknown()
            with trio.move_on_after(PULSE_S):
                message, self._is_asking = await self._wants.receive(), True
            await self._talk.send(message)

    async def _hear(self) -> Status:
        index, versions = self._heard, None
        while True:
            match message := await self._talk.receive():
                case Changes(added, removed):
                    versions = dict(index.versions) if versions is None else versions
                    for id_ in removed:
                        versions.pop(messages.decode_id(id_), None)
                    versions.update((it.id, it) for it in map(messages.decode_version, added))
                    if len(versions) > MAX_VERSIONS:
                        raise ProtocolError(f"the peer's folder has more than {MAX_VERSIONS:,} files.")
                case Status():
                    if versions is not None or message.seen != index.seen:
                        self._heard = Index(index.versions if versions is None else versions, message.seen)
                    return message
                case Offered() | Refused() if self._is_asking:
                    self._is_asking = False
                    self._answer.send_nowait(message)
                case Refused(reason):
                    raise NoStateError(reason)
                case _:
                    raise ProtocolError(f"the peer sent {type(message).__name__} out of turn.")


def _part_of(data: memoryview, span: range) -> contextlib.AbstractContextManager[memoryview]:
    return contextlib.nullcontext(data[span.start : span.stop])


def _changes(known: Index, index: Index) -> Iterator[Changes]:
    if index.versions is not known.versions:
        removed: Iterator[Id] = iter(known.versions.keys() - index.versions.keys())
        added: Iterator[Version] = (it for id_, it in index.versions.items() if id_ not in known.versions)
        while batch := tuple(map(messages.encode_id, itertools.islice(removed, BATCH))):
            yield Changes(removed=batch)
        while batch := messages.encode_versions(itertools.islice(added, BATCH)):
            yield Changes(added=batch)


@contextlib.asynccontextmanager
async def watching(group: Group, member: bytes, watch: Watch) -> AsyncIterator[Watcher]:
    """Raises `UnreachableError` if the lane cannot be made or breaks, and `NoStateError` if the peer shares nothing."""

    def open_service() -> object:
        lane.send(Open(messages.SERVICE))
        return lane.receive()

    try:
        with contextlib.closing(group.dialer(member)) as dialer, contextlib.closing(await dialer.dial()) as lane:
            talk = Talk(lane)
            if not isinstance(answer := await lane.run(open_service), Open):
                if isinstance(answer, Failure) and answer.code == NO_SERVICE:
                    raise NoStateError("it was started without --share")
                raise ConnectionError
            await talk.send(watch)
            yield Watcher(talk)
    except LANE_FAULTS as fault:
        raise UnreachableError(explain_fault(fault)) from None
