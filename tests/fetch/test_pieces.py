"""Real fetches in pieces smaller than a chunk, as a slow lane asks for them."""

import itertools

import pytest
import torch

from p2psync._channel import schedule
from p2psync._channel.pieces import MIN_PIECE
from p2psync._serve.server import Server
from p2psync._store.assembly import Assembly
from tests.fetch.test_deltas import nudge, weights
from tests.support import MIB, assert_same, noise


@pytest.fixture
def lengths(monkeypatch):
    """Has every lane seem slow and far. Gives the lengths that donors are asked for."""
    asked, read = [], Server._read
    monkeypatch.setattr(schedule, "piece_size", lambda *_: MIN_PIECE)
    monkeypatch.setattr(schedule, "_NEAR_S", 0)
    monkeypatch.setattr(Server, "_read", lambda *args: (asked.append(args[-2].length), read(*args)))
    return asked


@pytest.mark.parametrize("on_disk", [False, True])
def test_pieces_are_compressed_and_put_together_across_broken_lanes(
    donor, make_node, make_proxy, tmp_path, lengths, on_disk
):
    donor.publish(state := {"w": weights(6), "random": noise(1.5), "small": torch.arange(9)})
    joiner = make_node(listen=None, compression="on", cache_dir=tmp_path if on_disk else None)
    got = joiner.fetch(make_proxy(donor, cut_at=[MIB], flip_at=[3 * MIB]).ticket)
    assert_same(got.state, state)
    assert lengths.count(MIN_PIECE) > 200 and got.report.wire_bytes < 7 * MIB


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
