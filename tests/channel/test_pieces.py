"""Chunks in pieces, as the schedule deals them out. No sockets and no sleeps."""

import collections
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from p2psync._channel.pieces import MIN_PIECE
from p2psync._channel.requests import Availability
from p2psync._channel.schedule import Schedule
from p2psync._channel.window import Window

CHUNK, CHUNKS, TICK = 8 * MIN_PIECE, 12, 0.05


def fetch(rng, peers, lanes_each, mishaps, is_far=False):
    """Lanes answer at random paces. Returns how many bytes were sent."""
    schedule = Schedule(range(0, CHUNK * CHUNKS + 1, CHUNK), range(CHUNKS))
    sources = [Availability({chunk: chunk for chunk in range(CHUNKS)}) for _ in range(peers)]
    for source in sources:
        source.window = Window(0.1, bbr=False)
        schedule.add_source(source)
    lanes = {schedule.open_lane(source, 0.1): rng.uniform(0.02, 0.6) for source in sources for _ in range(lanes_each)}
    written, verified, writing, sent = collections.defaultdict(list), [], set(), 0
    for tick in range(5000):
        for lane, pace in list(lanes.items()):
            if not schedule.missing:
                assert sorted(verified) == list(range(CHUNKS))
                return sent
            if rng.random() < mishaps:  # it breaks, or freezes for good
                lanes[schedule.open_lane(lane.source, 0.1, itertools.count().__next__)] = lanes.pop(lane)
                if lane in writing or rng.random() < 0.5:
                    writing.discard(lane)
                    schedule.close_lane(lane)
                else:
                    lane.silent = True
            elif lane in writing:
                writing.remove(lane)
                written[(request := lane.pending[0]).split].append((request.offset, request.size))
                if schedule.completes(request):
                    verified += request.chunks
                    if request.split:
                        pieces = sorted(written[request.split])
                        assert [start + size for start, size in pieces] == [*(start for start, _ in pieces[1:]), CHUNK]
                schedule.answered(lane, tick * TICK, stored=True)
            elif lane.pending and rng.random() < pace:
                sent += (request := lane.pending[0]).size
                if schedule.claim(lane):
                    rivals = [other.pending[0] for other in writing if other.pending[0].mask & request.mask]
                    assert all(request.split and other.split is request.split for other in rivals)
                    writing.add(lane)
                else:
                    schedule.answered(lane, tick * TICK, stored=False)
            else:
                lane.is_far = is_far
                schedule.top_up(lane, tick * TICK)
    raise AssertionError("it never ends")


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.sampled_from([1, 4, 40]))
def test_a_single_donor_sends_no_byte_twice_however_uneven_its_lanes(seed, lanes):
    assert fetch(random.Random(seed), 1, lanes, mishaps=0) == CHUNK * CHUNKS


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(1, 3), st.integers(1, 6), st.booleans())
def test_every_chunk_is_put_together_once_while_lanes_break_and_freeze(seed, peers, lanes, is_far):
    fetch(random.Random(seed), peers, lanes, mishaps=0.01, is_far=is_far)


@pytest.mark.parametrize("is_far", [True, False])
def test_the_last_piece_from_a_far_peer_is_asked_for_once_more_when_it_is_late(is_far):
    schedule = Schedule([0, CHUNK], [0])
    source = Availability({0: 0})
    source.window, source.lanes = Window(0.1, bbr=False), 8
    schedule.add_source(source)
    late, *others = lanes = [schedule.open_lane(source, 0.1) for _ in range(8)]
    for lane in lanes:
        lane.is_far = is_far
        assert len(schedule.top_up(lane, 0.0)) == 1  # the first lanes leave work for the others
    for lane in others:
        assert schedule.claim(lane) and not schedule.completes(lane.pending[0])
        schedule.answered(lane, 0.2, stored=True)
    assert not schedule.top_up(others[0], 0.21)
    again = [piece.offset for lane in others for piece in schedule.top_up(lane, 0.4)]
    assert again == [late.pending[0].offset] * is_far


def test_pieces_shrink_until_they_fit_between_the_faults_of_a_link_and_then_grow_again():
    schedule = Schedule(range(0, CHUNK * CHUNKS + 1, CHUNK), range(CHUNKS))
    source = Availability({chunk: chunk for chunk in range(CHUNKS)})
    source.window = Window(0.001, bbr=False)
    schedule.add_source(source)
    sizes = []
    for _ in range(4):
        lane = schedule.open_lane(source, 0.001, itertools.count().__next__)
        sizes.append(schedule.top_up(lane, 0.0, singly=True)[0].size)
        schedule.close_lane(lane)
    assert sizes == [CHUNK, CHUNK // 2, CHUNK // 4, MIN_PIECE]
    lane, sizes = schedule.open_lane(source, 0.001), []
    while schedule.missing:
        schedule.top_up(lane, 0.0, singly=True)
        sizes.append(lane.pending[0].size)
        assert schedule.claim(lane)
        schedule.completes(lane.pending[0])
        schedule.answered(lane, 0.0, stored=True)
    assert max(sizes) > MIN_PIECE and sum(sizes) == CHUNK * CHUNKS
