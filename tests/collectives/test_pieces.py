"""A channel's outbox and inbox, joined by lanes that are only lists."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2psync._channel.inbox import Inbox, Slot
from p2psync._channel.outbox import Load, Outbox, Outgoing
from p2psync._errors import ProtocolError
from p2psync._wire.messages import Piece
from p2psync._wire.noise import Garbled


class Ends:
    def __init__(self, round_trip=0.1):
        self.outbox, self.arrived = Outbox(), []
        self.outbox.note_round_trip(round_trip)
        self.inbox = Inbox(self._accept)

    def _accept(self, head, size):
        buffer = memoryview(bytearray(size))
        return Slot(buffer, lambda: self.arrived.append((head, bytes(buffer))))

    def send(self, head, payload, urgent=False, tag=None):
        self.outbox.add(Outgoing(head, memoryview(payload), tag=tag), urgent=urgent)

    def take(self, load, lanes=1, now=0.0):
        if (part := self.outbox.take(load, lanes, now)) is None:
            return None
        message, span = part.message, part.span
        piece = Piece(
            message.number, self.outbox.floor, message.head, len(message.payload), span.start, len(span), 0, 0
        )
        return piece, message.payload[span.start : span.stop]

    def store(self, piece, data):
        return self.inbox.store(piece, lambda out: out.__setitem__(slice(None), data))


@given(st.lists(st.sampled_from([0, 1, 13_000, 14_000, 100_000]), max_size=8), st.randoms(use_true_random=False))
def test_each_message_arrives_once_however_lanes_lag_and_break(sizes, rng):
    ends, now, delivered = Ends(), 0.0, []
    sent = [(b"%d" % number, bytes([number + 1]) * size) for number, size in enumerate(sizes)]
    for head, payload in sent:
        ends.send(head, payload, urgent=rng.random() < 0.3)
    lanes = [[Load(), [], 0] for _ in range(3)]  # what is on the wire, and how many pieces were dealt with
    for step in range(10_000):
        if ends.outbox.is_empty:
            break
        is_hostile = step < 200
        lane, now = rng.choice(lanes) if is_hostile else lanes[step % 3], now + (rng.random() if is_hostile else 0)
        event = rng.choice(["send", "arrive", "confirm", "break"]) if is_hostile else "all"
        if event in ("send", "all") and (piece := ends.take(lane[0], 3, now)):
            lane[1].append(piece)
        if event in ("arrive", "all") and lane[1]:
            ends.store(*lane[1].pop(0))
            lane[2] += 1
        if event in ("confirm", "all"):
            confirmed = ends.outbox.confirm(lane[0], lane[2], now)
            assert {message.head for message in confirmed} <= {head for head, _ in ends.arrived}
            delivered += [message.head for message in confirmed]
        if event == "break":
            ends.outbox.drop(lane[0])
            lane[:] = Load(), [], 0
    assert sorted(ends.arrived) == sent and sorted(delivered) == [head for head, _ in sent]
    assert ends.outbox.backlog == 0


def test_64_kb_fit_the_first_flights_of_five_far_lanes_and_one_near_lane():
    for round_trip, expected in [(0.1, 5), (0.0001, 1)]:
        ends = Ends(round_trip)
        ends.send(b"m", bytes(64_000))
        assert sum(ends.take(Load(), 6) is not None for _ in range(6)) == expected


def test_an_idle_lane_sends_again_what_another_is_late_with():
    ends, slow, idle = Ends(), Load(), Load()
    ends.send(b"m", b"payload")
    ends.take(slow)
    assert ends.take(idle, now=0.1) is None
    assert ends.take(idle, now=0.3) is not None
    assert len(ends.outbox.confirm(idle, 1, 0.4)) == 1 and ends.outbox.confirm(slow, 1, 5) == []


def test_a_cancelled_message_is_not_sent_again_and_holds_nothing_up():
    ends, lane = Ends(), Load()
    ends.send(b"cancelled", bytes(50_000), tag="round")
    ends.send(b"kept", b"1")
    ends.store(*ends.take(lane))
    ends.outbox.cancel("round")
    ends.outbox.drop(lane)
    ends.store(*ends.take(lane := Load()))
    ends.outbox.confirm(lane, 1, 1)
    assert ends.arrived == [(b"kept", b"1")] and ends.outbox.is_empty and not ends.outbox.backlog


def test_a_piece_that_was_damaged_counts_only_when_it_comes_again():
    def garble(out):
        out[:] = b"xx"
        raise Garbled("damaged")

    ends, piece = Ends(), Piece(0, 0, b"m", 2, 0, 2, 2, 0)
    with pytest.raises(Garbled):
        ends.inbox.store(piece, garble)
    assert not ends.arrived and ends.store(piece, b"ok") and ends.arrived == [(b"m", b"ok")]


@pytest.mark.parametrize(
    "second", [(b"m", 8, 2, 4), (b"m", 8, 6, 4), (b"m", 8, -1, 1), (b"m", 8, 4, 0), (b"m", 9, 4, 4), (b"n", 8, 4, 4)]
)
def test_pieces_that_do_not_tile_their_message_are_refused(second):
    ends = Ends()
    ends.store(Piece(0, 0, b"m", 8, 0, 4, 4, 0), bytes(4))
    with pytest.raises(ProtocolError):
        ends.store(Piece(0, 0, *second, 0, 0), bytes(second[-1]))


def test_confirming_more_than_was_sent_is_refused():
    with pytest.raises(ProtocolError):
        Outbox().confirm(Load(), 1, 0)
