"""What channels and their users read from peers. Importing this adds to the targets."""

from p2psync._collectives.averaging import messages as averaging
from p2psync._collectives.channel import Slot
from p2psync._collectives.channel.inbox import Inbox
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
