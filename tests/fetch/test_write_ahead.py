"""A long answer is written to its place record by record, before it is known to be whole or right."""

import pytest

import p2psync
from p2psync._channel import schedule as schedule_module
from p2psync._channel.requests import Availability, ChunkRequest
from p2psync._channel.schedule import Schedule
from p2psync._fetch.receiving import _ChunkWorker
from tests.support import MIB, assert_same, noise


def two_lanes():
    schedule, source = Schedule(range(5), range(4)), Availability({chunk: chunk for chunk in range(4)})
    schedule.add_source(source)
    first, second = (schedule.open_lane(source, 0.01) for _ in range(2))
    first.ask(ChunkRequest(range(4), 0, 4), 0)
    return schedule, first, second


def test_a_lane_that_stalls_between_records_is_overtaken_and_writes_no_more():
    schedule, slow, fast = two_lanes()
    assert schedule.claim_for_now(slow)
    fast.ask(ChunkRequest(range(1, 2), 1, 1), 0)
    assert not schedule.claim(fast)  # a record is being written
    schedule.release(slow)
    assert not schedule.claim_for_now(slow)
    assert schedule.claim(fast)
    schedule.answered(fast, 1, stored=True)
    assert not schedule.claim_for_now(slow) and not schedule.claim(slow)


@pytest.fixture
def after_writing(monkeypatch):
    """Makes requests long on any machine. Holds what to do with the first place that has been written ahead."""
    write_ahead, actions = _ChunkWorker._write_ahead, []

    def watched(worker, request):
        written, records = write_ahead(worker, request)
        if written and actions:
            actions.pop()(worker._place(request))
        return written, records

    monkeypatch.setattr(schedule_module, "_REQUEST_S", 1e9)
    monkeypatch.setattr(Schedule, "_piece_size", lambda *_: 4 * MIB)
    monkeypatch.setattr(_ChunkWorker, "_write_ahead", watched)
    return actions


def test_an_honest_peer_is_not_blamed_for_bytes_written_over_its_answer(donor, make_node, after_writing):
    donor.publish(state := noise(32))
    after_writing.append(lambda place: place.__setitem__(0, place[0] ^ 1))
    assert_same(make_node(listen=None, compression="off").fetch(donor.ticket).state, state)
    assert not after_writing


def test_a_rival_halfway_through_an_answer_loses_none_of_it(donor, make_node, after_writing, monkeypatch):
    claim_for_now, calls = Schedule.claim_for_now, []
    monkeypatch.setattr(
        Schedule, "claim_for_now", lambda *given: calls.append(1) or (len(calls) % 3 and claim_for_now(*given))
    )
    donor.publish(state := noise(32))
    got = make_node(listen=None, compression="off").fetch(donor.ticket)
    assert_same(got.state, state)
    assert len(calls) > 3


def test_a_peer_whose_long_answers_are_wrong_is_still_refused(donor, make_node, after_writing):
    joiner = make_node(listen=None, compression="off")
    donor.publish(noise(32))
    joiner.fetch(donor.ticket)
    with donor._engine.catalog.snapshots("default")[0].reading(range(32 * MIB)) as data:
        data[9 * MIB] ^= 1
    with pytest.raises(p2psync.ProtocolError, match="does not match the manifest"):
        joiner.fetch(donor.ticket)
