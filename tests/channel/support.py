"""The far end of a channel that has no lanes."""

import itertools
import os

from p2psync._channel.outbox import InFlight
from p2psync._errors import Gone
from p2psync._wire import messages
from p2psync._wire.messages import Attach, Piece


def store(inbox, piece, fill):
    """As a lane does. Returns whether the piece was needed."""
    message = inbox.expect(piece)
    return bool(message) and inbox.store(message, piece.start, piece.start + piece.length, fill)


class FarEnd:
    def __init__(self, channel):
        self.channel, self._load, self._numbers = channel, InFlight(), itertools.count()
        self.restart()

    def restart(self):
        self._inbox = self.channel.attach(Attach(os.urandom(8), compression="auto"))

    def begin(self, number, message, payload=b""):
        """Sends the first half. Returns what sends the second."""
        inbox, head, order, total = self._inbox, messages.encode(message, id=number), next(self._numbers), len(payload)

        def send(start, end):
            piece = Piece(order, 0, head, total, start, end - start, end - start, 0)
            store(inbox, piece, lambda out: out.__setitem__(slice(None), payload[start:end]))

        if total > 1:
            send(0, total // 2)
        return lambda: send(total // 2, total)

    def send(self, number, message, payload=b""):
        self.begin(number, message, payload)()

    def receive(self, pieces=None):
        """Takes and confirms so many pieces, or all. Returns the number, head and payload of each whole message."""
        outbox, load, whole, parts = self.channel.outbox, self._load, [], {}
        for part in itertools.islice(iter(lambda: outbox.take(load, 1, 0), None), pieces):
            lend, span, on_gone = part.message.payload
            try:
                with lend(span[part.span.start : part.span.stop]) as data:
                    parts.setdefault(part.message, []).append(bytes(data))
            except Gone:
                on_gone()
            for message in outbox.confirm(load, load.confirmed + 1, 0):
                head, number = messages.decode_head(message.head)
                whole.append((number, head, b"".join(parts.pop(message))))
        return whole
