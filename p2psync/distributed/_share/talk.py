"""A shared folder's messages on a lane. Each lane has one question, and the answers to it."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import trio

from p2psync._errors import NoStateError, ProtocolError, UnreachableError
from p2psync._group import Group
from p2psync._net.lane import LANE_FAULTS, SEND_BUFFER, Lane, explain_fault, scratch, sealed_size
from p2psync._wire.messages import NO_SERVICE, Data, Failure, Open, Unknown
from p2psync.distributed._share import messages
from p2psync.distributed._share.index import Id, Index, Version
from p2psync.distributed._share.messages import BATCH, MAX_FRAME, MAX_VERSIONS, Changes, Message, Refused, Status

# An end that has nothing to say says so this often. A lane that is silent for several times as long is replaced.
PULSE_S, _PATIENCE_S = 2.0, 10.0


class Talk:
    def __init__(self, lane: Lane) -> None:
        self._lane, self._buffer, self._heard = lane, scratch(SEND_BUFFER), Index()
        lane.patience, lane.pace = _PATIENCE_S, None

    async def send(self, *batch: Message) -> None:
        def write() -> None:
            for data in map(messages.encode, batch):
                lend = functools.partial(_part_of, memoryview(data))
                self._lane.send_with_payload(Data(count=len(data)), lend, range(len(data)), self._buffer)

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

    async def hear(self) -> tuple[Status, Index]:
        """The next that the other end tells. Raises `NoStateError` if the peer refuses."""
        index, versions = self._heard, None
        while True:
            match message := await self.receive():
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
                    return message, self._heard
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
async def asking(group: Group, member: bytes, question: Message) -> AsyncIterator[Talk]:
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
            await talk.send(question)
            yield talk
    except LANE_FAULTS as fault:
        raise UnreachableError(explain_fault(fault)) from None
