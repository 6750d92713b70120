"""What channels and their users read from peers. Importing this adds to the targets."""

from p2psync._collectives.averaging import messages as averaging
from p2psync._collectives.channel import Channel, Slot
from p2psync._collectives.channel.inbox import Inbox
from p2psync._collectives.job import messages as job
from p2psync._collectives.job import roster
from p2psync._collectives.job.key_value import KeyValueStore
from p2psync._collectives.job.operations import Operations
from p2psync._options import Settings
from p2psync._wire import messages
from tests.fuzz.targets import target

SEPARATOR = b"\xc1"  # which msgpack never uses


def _each(data, decode):
    return [decode(item) for item in data.split(SEPARATOR)]


@target(SEPARATOR.join(messages.encode(messages.Piece(1, 0, b"head", 8, start, 4, 4, 0)) for start in (4, 0)))
def pieces(data):
    """A message is delivered only when every byte of it has been written."""

    def accept(head, size):
        def check():
            assert all(buffer)

        return Slot(buffer := memoryview(bytearray(size)), check) if size < 1000 else None

    def fill(out):
        out[:] = b"\1" * len(out)

    inbox = Inbox(accept)
    for piece in _each(data, messages.decode):
        if isinstance(piece, messages.Piece):
            inbox.store(piece, fill)


@target(
    *map(averaging.encode, [messages.Share(b"r", b"l", 0, 1.0, 4), averaging.Mean(b"r", 0), averaging.Refusal(b"r")])
)
def averaging_heads(data):
    averaging.decode(data)


_CALLS = [
    job.Call("all_gather", b"g", (0, 1, 2), ("uint8[2]",), ("uint8[2]",) * 3, (2,), (2,) * 3, rank=rank)
    for rank in (1, 2)
]
_QUERIES = [job.Query("set", ("k",), (b"1",)), job.Query("add", ("k",), amount=2), job.Query("get", ("k", "l"))]


@target(
    SEPARATOR.join(map(job.encode, [*_CALLS, job.Failed(bytes(16), "why"), job.Left(1, 1)])),
    SEPARATOR.join(map(job.encode, _QUERIES)),
    job.encode(job.Roster(1, ("a", "b"), (1, 2), ("t", "t"))),
)
def job_messages(data):
    operations = Operations(0, [0, 1, 1], {1: Channel(None, Settings(), None)}, lambda *_: None)
    store = KeyValueStore()
    for message in _each(data, job.decode):
        match message:
            case job.Call():
                operations.receive_call(1, message)
            case job.Failed():
                operations.receive_failure(message)
            case job.Left():
                operations.receive_left(1, message)
            case job.Query():
                store.ask(message, job.encode)
            case job.Roster():
                roster.check(message, 2)
                roster.label(message, message.place)
