"""A real receiver and a real donor's session, each with a peer that the test plays. No sockets."""

import contextlib
import functools
import random
import types

import trio
import trio.testing

from p2psync._fetch.health_table import HealthTable
from p2psync._fetch.line import Client, Lines
from p2psync._fetch.receiving import ChunkTransfer, Intake
from p2psync._fetch.remote_peer import Asker, RemotePeer
from p2psync._fetch.schedule import Schedule, Source
from p2psync._format.manifest import digest
from p2psync._options import Settings
from p2psync._serve.session import Session
from p2psync._store.assembly import Assembly
from p2psync._store.store import MemoryStore
from p2psync._threads import Stop
from p2psync._wire.messages import Data, Read
from tests.channel.support import FarEnd

CHUNK, CHUNKS = 512, 4
STATE = random.Random(0).randbytes(CHUNK * CHUNKS)


def chunks(first, count=1):
    return STATE[first * CHUNK : (first + count) * CHUNK]


def simulated(test):
    """Runs it under trio, where time passes whenever every task waits."""

    @functools.wraps(test)
    def run(*args, **options):
        trio.run(functools.partial(test, *args, **options), clock=trio.testing.MockClock(autojump_threshold=0))

    return run


async def settle():
    await trio.sleep(0.25)


class _Selection(list):
    def __init__(self):
        super().__init__(range(CHUNKS))
        self.remote, self.bounds, self.payload = self, range(0, len(STATE) + 1, CHUNK), [CHUNK] * CHUNKS
        self.hashes = [digest(chunks(chunk)) for chunk in self]


class Donor(FarEnd):
    def __init__(self, intake):
        dialer = types.SimpleNamespace(label="donor", ticket=None, close=tuple)
        client = Client(Lines(Settings(), None, lambda _: None), dialer)
        super().__init__(client.line.channel)
        peer = RemotePeer(client, "a", Asker(), HealthTable(30), named=True)
        self._transfer = ChunkTransfer(peer, b"version", intake, Source({chunk: chunk for chunk in range(CHUNKS)}))
        self.scope, self.outcome, self.orders = trio.CancelScope(), None, {}

    async def supply(self):
        try:
            with self.scope:
                await self._transfer.receive(str)
                self.outcome = "whole"
        except Exception as error:
            self.outcome = error

    def hear(self):
        """Returns the new requests, and notes in `orders` the number of the last `Read` for each chunk."""
        requests = [(number, head) for number, head, _ in self.receive()]
        for number, head in requests:
            if isinstance(head, Read):
                self.orders |= dict.fromkeys(range(head.first, head.first + head.count), number)
        return requests

    def begin_answer(self, first, count=1, payload=None):
        self.hear()
        return self.begin(self.orders[first], Data(first, count), payload or chunks(first, count))

    def answer(self, *numbers):
        for chunk in numbers:
            self.begin_answer(chunk)()

    async def fall_silent(self):
        self.channel.quiet = 100
        await settle()


class Receiver:
    def __init__(self, nursery):
        self.memory, selection, self._nursery = bytearray(len(STATE)), _Selection(), nursery
        self.assembly = Assembly(selection, MemoryStore(selection, memoryview(self.memory)))
        self.intake = Intake(Schedule(selection.bounds, range(CHUNKS)), self.assembly)
        self.intake.schedule.expects_others = True

    async def meet(self):
        self._nursery.start_soon((donor := Donor(self.intake)).supply)
        await settle()
        return donor

    @property
    def held(self):
        return [chunk for chunk in range(CHUNKS) if self.assembly.verified[chunk]]


@contextlib.asynccontextmanager
async def receiving():
    """Whatever happens in the block, no chunk counts as verified that is not right, and none counts twice."""
    async with trio.open_nursery() as nursery:
        yield (receiver := Receiver(nursery))
        nursery.cancel_scope.cancel()
    assert all(receiver.memory[chunk * CHUNK :][:CHUNK] == chunks(chunk) for chunk in receiver.held)
    assert receiver.assembly.fetched_bytes == CHUNK * len(receiver.held)
    assert not (receiver.intake.writers or receiver.intake.errands or receiver.intake.schedule.sources)


class Asking(FarEnd):
    """A receiver at a real server. Work for which that would start a thread waits for `work`."""

    def __init__(self, server, key):
        async def make():
            session = Session(types.SimpleNamespace(key=key, peer_key=b"peer", path="direct"), Settings(), None, answer)
            session._token = types.SimpleNamespace(run_sync_soon=lambda _: None)
            return session

        answer = server._answer
        self.session = trio.run(make)
        super().__init__(self.session.channel)

    def work(self):
        self.session._do_jobs(Stop())
