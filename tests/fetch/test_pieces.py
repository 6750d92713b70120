"""Real fetches in pieces smaller than a chunk, as a donor cuts them for slow lanes."""

import itertools

import pytest
import torch

import p2psync
from p2psync._channel.outbox import Outbox
from p2psync._store.assembly import Assembly
from tests.fetch.test_deltas import nudge, weights
from tests.support import MIB, assert_same, noise


@pytest.fixture
def lengths(monkeypatch):
    """Has every lane seem slow. Gives the lengths of the pieces that are sent."""
    sent, take = [], Outbox.take

    def watch(outbox, load, *rest):
        outbox.is_near, load.rate = False, 0
        if part := take(outbox, load, *rest):
            sent.append(len(part.span))
        return part

    monkeypatch.setattr(Outbox, "take", watch)
    return sent


@pytest.mark.parametrize("on_disk", [False, True])
def test_pieces_are_compressed_and_put_together_across_broken_lanes(
    donor, make_node, make_proxy, tmp_path, lengths, on_disk
):
    donor.publish(state := {"w": weights(6), "random": noise(1.5), "small": torch.arange(9)})
    joiner = make_node(listen=None, compression="on", cache_dir=tmp_path if on_disk else None)
    got = joiner.fetch(make_proxy(donor, cut_at=[MIB], flip_at=[3 * MIB]).ticket)
    assert_same(got.state, state)
    assert sum(length > 4096 for length in lengths) > 200 and got.report.wire_bytes < 7 * MIB


@pytest.mark.parametrize("base_changes", [False, True])
def test_pieces_come_as_deltas_unless_their_base_has_changed(donor, make_node, monkeypatch, lengths, base_changes):
    joiner = make_node(listen=None, compression="on")
    donor.publish(state := weights(4))
    joiner.fetch(donor.ticket, into=(target := torch.empty_like(state)))
    donor.publish(nudge(state))
    if base_changes:
        missing = Assembly.missing
        monkeypatch.setattr(Assembly, "missing", lambda assembly: (target[:100].zero_(), missing(assembly))[1])
    wire_bytes = joiner.fetch(donor.ticket, into=target).report.wire_bytes
    assert_same(target, state)
    assert MIB / 2 < wire_bytes < MIB if base_changes else wire_bytes < MIB / 8


def test_a_wrong_piece_is_put_down_to_the_peer_that_sent_it(make_node, joiner, lengths):
    liar, honest = make_node(), make_node(upload_limit=8 * MIB)
    for node in (liar, honest):
        node.publish(state := noise(8))
    joiner.fetch(liar.ticket)
    (snapshot,) = liar._engine.catalog.snapshots("default")
    with snapshot.reading(range(8 * MIB)) as data:
        torch.frombuffer(data, dtype=torch.uint8)[::MIB] += 1
    got = joiner.fetch([liar.ticket, honest.ticket])
    assert_same(got.state, state)
    assert "does not match the manifest" in got.report.sources[0].error and got.report.sources[1].error is None


def test_progress_moves_within_a_chunk_and_never_back(make_node, joiner):
    donor, seen = make_node(upload_limit=MIB / 3), []
    donor.publish(noise(1))
    joiner.fetch(donor.ticket, progress=lambda progress: seen.append(progress.done_bytes))
    assert len(set(seen)) > 3 and seen[-1] == MIB
    assert all(earlier <= later for earlier, later in itertools.pairwise(seen))


def test_a_peer_whose_long_answers_are_wrong_is_refused(donor, make_node):
    joiner = make_node(listen=None, compression="off")
    donor.publish(noise(32))
    joiner.fetch(donor.ticket)
    with donor._engine.catalog.snapshots("default")[0].reading(range(32 * MIB)) as data:
        data[9 * MIB] ^= 1
    with pytest.raises(p2psync.ProtocolError, match="does not match the manifest"):
        joiner.fetch(donor.ticket)


def test_waiting_for_our_own_download_limit_is_not_taken_for_lateness(donor, make_node):
    donor.publish(noise(4))
    assert make_node(listen=None, download_limit=2 * MIB).fetch(donor.ticket).report.wire_bytes < 4.4 * MIB
