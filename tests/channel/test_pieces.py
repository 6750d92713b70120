"""A channel's outbox and inbox, joined by lanes that are only lists."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from p2psync._channel.inbox import Inbox, Slot
from p2psync._channel.outbox import FIRST_FLIGHT, InFlight, Loan, Outbox, Outgoing
from p2psync._errors import ProtocolError
from p2psync._wire.messages import Piece
from p2psync._wire.noise import Garbled
from tests.channel.support import store

DATA = random.Random(0).randbytes(4 << 20)


class Ends:
    def __init__(self, round_trip=0.1):
        self.outbox, self.arrived = Outbox(), []
        self.outbox.note_round_trip(round_trip)
        self.outbox.is_near = round_trip < 0.001
        self.inbox = Inbox(self._accept)

    def _accept(self, head, size):
        buffer = memoryview(bytearray(size))
        self.slot = Slot(buffer, lambda: self.arrived.append((head, bytes(buffer))))
        return self.slot

    def send(self, head, payload, urgent=False, tag=None):
        self.outbox.add(Outgoing(head, Loan.of(payload), tag=tag), urgent=urgent)

    def take(self, load, lanes=1, now=0.0):
        if (part := self.outbox.take(load, lanes, now)) is None:
            return None
        message, span = part.message, part.span
        total = len(message.payload.span)
        piece = Piece(message.number, self.outbox.floor, message.head, total, span.start, len(span), len(span), 0)
        return piece, message.payload.lend(span)

    def store(self, piece, data):
        return self.fill(piece, lambda out: out.__setitem__(slice(None), data))

    def fill(self, piece, fill):
        return store(self.inbox, piece, fill)


@given(st.lists(st.sampled_from([0, 1, 13_000, 14_000, 100_000, 600_000]), max_size=8), st.integers(0, 2**32))
def test_each_message_arrives_once_however_lanes_lag_freeze_and_break(sizes, seed):
    """What was on a broken lane's wire may still arrive, after it has been sent again in smaller pieces."""
    ends, now, delivered, strays, rng = Ends(), 0.0, [], [], random.Random(seed)
    sent = [(b"%d" % number, DATA[number : number + size]) for number, size in enumerate(sizes)]
    for head, payload in sent:
        ends.send(head, payload, urgent=rng.random() < 0.3)
    lanes = [[InFlight(), [], 0] for _ in range(3)]  # what is on the wire, and how many pieces were dealt with
    for step in range(10_000):
        if ends.outbox.is_empty:
            break
        is_hostile = step < 200
        lane, now = rng.choice(lanes) if is_hostile else lanes[step % 3], now + (rng.random() if is_hostile else 0)
        event = rng.choice(["send", "send", "arrive", "confirm", "freeze", "break", "stray"]) if is_hostile else "all"
        if event in ("send", "all") and (piece := ends.take(lane[0], 3, now)):
            lane[1].append(piece)
        if event in ("arrive", "all") and lane[1]:
            ends.store(*lane[1].pop(0))
            lane[2] += 1
        if event in ("confirm", "all"):
            confirmed = ends.outbox.confirm(lane[0], lane[2], now)
            assert {message.head for message in confirmed} <= {head for head, _ in ends.arrived}
            delivered += [message.head for message in confirmed]
        if event == "freeze":
            ends.outbox.doubt(lane[0])
        if event == "break":
            ends.outbox.drop(lane[0])
            strays += lane[1]
            lane[:] = InFlight(rate=rng.choice([0, 1e6, 1e9])), [], 0
        if event == "stray" and strays:
            ends.store(*strays.pop(rng.randrange(len(strays))))
    for stray in strays:
        ends.store(*stray)
    is_whole = sorted(ends.arrived) == sent
    assert is_whole and sorted(delivered) == [head for head, _ in sent]
    assert ends.outbox.backlog == ends.outbox.flying == ends.outbox.owed == 0


@pytest.mark.parametrize("count", [1, 4, 40])
def test_no_byte_is_sent_twice_while_bytes_wait_however_uneven_the_lanes(count):
    ends, rng, sent, now = Ends(), random.Random(count), 0, 0.0
    ends.send(b"m", DATA)
    lanes = {InFlight(): rng.uniform(0.02, 0.6) for _ in range(count)}
    while ends.outbox.backlog:
        now += 0.05
        for lane, pace in lanes.items():
            if not lane.sent and ends.outbox.backlog:
                sent += ends.take(lane, count, now)[0].length
            elif lane.sent and rng.random() < pace:
                ends.outbox.confirm(lane, lane.confirmed + 1, now)
    assert sent == len(DATA)


def test_64_kb_fit_the_first_flights_of_six_far_lanes_and_one_near_lane():
    for round_trip, expected in [(0.1, 6), (0.0001, 1)]:
        ends = Ends(round_trip)
        ends.send(b"m", bytes(64_000))
        assert sum(ends.take(InFlight(), 8) is not None for _ in range(8)) == expected


def test_an_idle_lane_sends_again_what_another_is_late_with():
    ends, slow, idle = Ends(), InFlight(), InFlight()
    ends.send(b"m", b"payload")
    ends.take(slow)
    assert ends.take(idle, now=0.1) is None
    assert ends.take(idle, now=0.3) is not None
    assert ends.take(InFlight(), now=0.31) is None
    assert len(ends.outbox.confirm(idle, 1, 0.4)) == 1 and ends.outbox.confirm(slow, 1, 5) == []


@pytest.mark.parametrize(("round_trip", "is_paced", "now"), [(0.1, True, 60), (0.0001, False, 0.1)])
def test_a_piece_that_waits_for_a_download_limit_or_for_a_processor_is_not_sent_again(round_trip, is_paced, now):
    ends = Ends(round_trip)
    ends.outbox.is_paced = is_paced
    ends.send(b"m", b"payload")
    assert ends.take(InFlight()) and ends.take(InFlight(), now=now) is None


def test_a_slow_lane_does_not_take_on_a_large_piece_that_is_late():
    ends = Ends()
    ends.send(b"m", DATA[: 1 << 20])
    late, *_ = [ends.take(InFlight(rate=1e9)) for _ in iter(lambda: ends.outbox.backlog, 0)]
    assert ends.take(InFlight(rate=1e9), now=1)[0] == late[0]
    again = ends.take(InFlight(rate=1), now=2)
    assert again is None or again[0].length <= FIRST_FLIGHT


def test_what_a_silent_lane_holds_goes_first_and_on_another_lane():
    ends, silent = Ends(), InFlight()
    ends.send(b"m", DATA)
    held, _ = ends.take(silent)
    ends.outbox.doubt(silent)
    assert ends.take(silent) is None
    assert ends.take(InFlight())[0] == held


def test_pieces_shrink_until_they_fit_between_the_faults_of_a_link_and_then_grow_again():
    ends, gap, sizes = Ends(), 2 * FIRST_FLIGHT, []
    ends.send(b"m", DATA)
    lane, breaks = InFlight(rate=1e9), 0
    while piece := ends.take(lane):
        if piece[0].length > gap and sum(sizes) < len(DATA) / 8:
            ends.outbox.drop(lane)
            lane, breaks = InFlight(rate=1e9), breaks + 1
            assert breaks < 100
            continue
        ends.store(*piece)
        sizes.append(piece[0].length)
        ends.outbox.confirm(lane, lane.confirmed + 1, 0)
    is_whole = ends.arrived == [(b"m", DATA)]
    assert is_whole and breaks and sum(sizes) == len(DATA) and max(sizes) > 4 * gap


def test_the_limit_holds_back_bulk_but_not_what_is_urgent_or_lost():
    ends, lane = Ends(), InFlight()
    ends.outbox.limit = 100_000
    ends.send(b"bulk", DATA)
    sizes = [piece.length for piece, _ in iter(lambda: ends.take(lane), None)]
    assert sum(sizes[:-1]) < 100_000 <= sum(sizes) and not ends.outbox.has_work
    ends.send(b"urgent", b"!", urgent=True)
    assert ends.take(lane)[0].head == b"urgent"
    ends.outbox.drop(lane)
    ends.outbox.limit, lane = 1, InFlight()
    assert sum(piece.length for piece, _ in iter(lambda: ends.take(lane), None)) == sum(sizes) + 1
    ends.outbox.confirm(lane, len(lane.sent), 0.1)
    assert ends.take(lane)[0].start == sum(sizes)


def test_a_cancelled_message_is_not_sent_again_and_holds_nothing_up():
    ends, lane = Ends(), InFlight()
    ends.send(b"cancelled", bytes(50_000), tag="round")
    ends.send(b"kept", b"1")
    ends.store(*ends.take(lane))
    ends.outbox.cancel("round")
    ends.outbox.drop(lane)
    ends.store(*ends.take(lane := InFlight()))
    ends.outbox.confirm(lane, 1, 1)
    assert ends.arrived == [(b"kept", b"1")] and ends.outbox.is_empty and not ends.outbox.owed


def test_a_piece_that_was_damaged_counts_only_when_it_comes_again():
    def garble(out):
        out[:] = b"xx"
        raise Garbled("damaged")

    ends, piece = Ends(), Piece(0, 0, b"m", 2, 0, 2, 2, 0)
    with pytest.raises(Garbled):
        ends.fill(piece, garble)
    assert not ends.arrived and ends.store(piece, b"ok") and ends.arrived == [(b"m", b"ok")]


def test_nothing_is_written_to_a_slot_that_was_closed():
    ends = Ends()
    ends.store(Piece(0, 0, b"m", 4, 0, 2, 2, 0), b"ab")
    buffer = ends.slot.buffer
    ends.slot.close()
    assert not ends.store(Piece(0, 0, b"m", 4, 2, 2, 2, 0), b"cd")
    assert bytes(buffer) == b"ab\0\0" and not ends.arrived


@pytest.mark.parametrize(
    "second", [(b"m", 8, 6, 4), (b"m", 8, -1, 1), (b"m", 8, 4, 0), (b"m", 9, 4, 4), (b"n", 8, 4, 4)]
)
def test_pieces_that_do_not_fit_their_message_are_refused(second):
    ends = Ends()
    ends.store(Piece(0, 0, b"m", 8, 0, 4, 4, 0), bytes(4))
    with pytest.raises(ProtocolError):
        ends.store(Piece(0, 0, *second, 0, 0), bytes(second[-1]))


@pytest.mark.parametrize(("start", "length"), [(2, 4), (0, 8), (1, 2), (0, 4)])
def test_a_piece_that_overlaps_another_writes_nothing_and_completes_nothing(start, length):
    ends = Ends()
    ends.store(Piece(0, 0, b"m", 8, 0, 4, 4, 0), b"1234")
    assert not ends.store(Piece(0, 0, b"m", 8, start, length, length, 0), b"x" * length) and not ends.arrived
    ends.store(Piece(0, 0, b"m", 8, 4, 4, 4, 0), b"5678")
    assert ends.arrived == [(b"m", b"12345678")]


def test_a_peer_that_begins_messages_without_end_is_refused():
    ends = Ends()
    with pytest.raises(ProtocolError, match="too many messages"):
        for number in range(100_000):
            ends.inbox.expect(Piece(number, 0, b"m", 2, 0, 1, 1, 0))


def test_confirming_more_than_was_sent_is_refused():
    with pytest.raises(ProtocolError):
        Outbox().confirm(InFlight(), 1, 0)
