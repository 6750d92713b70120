"""Strangers, damaged bytes, and peers that send what no honest peer would."""

import contextlib
import os
import socket

import msgpack
import numpy as np
import pytest
import torch
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

import p2psync
from p2psync._format import manifest
from p2psync._net import listener
from p2psync._serve import admission
from p2psync._store.served import in_memory
from p2psync._store.snapshot import Snapshot
from p2psync._wire.address import parse_address
from p2psync._wire.handshake import MAGIC
from p2psync._wire.records import header
from tests.support import MIB, assert_same, noise, rewrite


def test_a_wrong_key_gets_neither_state_nor_manifest(donor, joiner, make_proxy):
    donor.publish({"w": noise(1)})
    proxy = make_proxy(donor)
    with pytest.raises(p2psync.NotAuthorizedError, match="refused the key"):
        joiner.fetch(rewrite(proxy.ticket, key=bytes(32)))
    assert proxy.forwarded[1] / proxy.connections < 250  # a greeting, one handshake message and the refusal


def test_nothing_readable_crosses_the_wire(donor, joiner, make_proxy):
    donor.publish({"a_telling_name": b"telling contents" * 1000}, name="a_telling_run")
    joiner.fetch((proxy := make_proxy(donor)).ticket, name="a_telling_run")
    assert MAGIC in proxy.recorded and b"telling" not in proxy.recorded


def test_a_grant_opens_one_state_until_it_is_revoked(donor, joiner):
    donor.publish(1, name="shared")
    donor.publish(2, name="private")
    keyring = donor._engine.network.keyring
    ticket = rewrite(donor.ticket, key=(grant := keyring.grant("shared")))
    assert joiner.fetch(ticket, name="shared").state == 1
    for name in ("private", "other"):
        with pytest.raises(p2psync.NoStateError, match=f"the name '{name}'. It has: 'shared'. To wait"):
            joiner.fetch(ticket, name=name)
    keyring.revoke(grant)
    with pytest.raises(p2psync.NotAuthorizedError):
        joiner.fetch(ticket, name="shared")


@pytest.mark.parametrize("direction", ["flip_at", "flip_up_at"])
def test_a_changed_byte_anywhere_is_detected_and_fetched_again(donor, make_node, make_proxy, direction):
    joiner = make_node(listen=None, compression="off")
    donor.publish(state := {"w": noise(1 / 256)})
    joiner.fetch(donor.ticket)
    # Confirmations and heartbeats make the lengths vary. These positions come before the last that a fetch needs.
    last = 4096 if direction == "flip_at" else 640
    for position in [*range(2, 640, 37), last]:
        proxy = make_proxy(donor, **{direction: [position]})
        assert_same(joiner.fetch(proxy.ticket).state, state)
        assert proxy.connections > 1, position


def test_changed_bytes_in_a_long_transfer_cost_only_their_records(donor, joiner, make_proxy):
    donor.publish(state := noise(64))
    got = joiner.fetch(make_proxy(donor, flip_at=[5 * MIB, 30 * MIB, 60 * MIB]).ticket)
    assert_same(got.state, state)
    assert 64 * MIB < got.report.wire_bytes < 90 * MIB


def test_a_link_that_damages_every_chunk_costs_only_the_damaged_pieces(donor, joiner, make_proxy):
    donor.publish(state := noise(1))
    got = joiner.fetch(make_proxy(donor, flip_at=range(5000, 10**8, 10**6)).ticket)
    assert_same(got.state, state)
    assert got.report.wire_bytes < 8 * MIB


def test_a_link_that_damages_everything_is_reported(donor, make_node, make_proxy):
    donor.publish(noise(1))
    with pytest.raises(p2psync.StalledError, match="nothing intact.*damaged"):
        make_node(listen=None, stall_timeout=1).fetch(make_proxy(donor, flip_at=range(5000, 10**8, 20_000)).ticket)


@pytest.mark.parametrize(
    "junk", [b"", b"P2PSY", MAGIC + header(4000), MAGIC + header(2**31), os.urandom(300)], ids=range(5)
)
def test_idle_and_junk_connections_cannot_starve_a_peer(donor, joiner, stack, monkeypatch, junk):
    monkeypatch.setattr(listener, "MAX_UNAUTHENTICATED", 32)
    donor.publish("hello")
    strangers = [stack.enter_context(socket.create_connection(parse_address(donor.addresses[0]))) for _ in range(100)]
    for stranger in strangers:
        with contextlib.suppress(ConnectionError):
            stranger.sendall(junk)
    assert joiner.fetch(donor.ticket, timeout=8).state == "hello"

    def is_open(stranger):
        with contextlib.suppress(ConnectionError):
            try:
                while stranger.recv(1000, socket.MSG_DONTWAIT):
                    pass
            except BlockingIOError:
                return True
        return False

    assert sum(map(is_open, strangers)) <= 32


def test_a_donor_short_of_lanes_still_serves(donor, joiner, monkeypatch):
    monkeypatch.setattr(admission, "MAX_LANES", 2)
    with p2psync.Node(listen="127.0.0.1:0") as starved:
        starved.publish(state := noise(64))
        assert_same(joiner.fetch(starved.ticket).state, state)


def forge(donor, tree, blobs=(), data=b"", **fields):
    """Have a real donor offer a manifest that it would never write."""
    fields = {
        "format": 1,
        "tree": tree,
        "blobs": blobs,
        "sizes": len(data).to_bytes(4, "big") if data else b"",
        "hashes": blake3(data).digest() if data else b"",
        **fields,
    }
    snapshot = Snapshot(0, b"", [0, len(data)])
    snapshot.fill(in_memory(memoryview(data)))
    snapshot.manifest = fields.get("raw") or msgpack.packb(fields)
    snapshot.hashes = {0: blake3(data).digest()}
    snapshot.version = blake3(snapshot.manifest).digest()
    donor._engine.catalog._versions_of("default").snapshots = (snapshot,)


def nested(depth):
    return ["list", nested(depth - 1)] if depth else 0


TENSOR = ["tensor", 0, 0]
BYTES_64 = [["uint8", [64], 0]]
FORGERIES = {
    "holds objects": {"tree": ["array", "|O", [8], 0], "blobs": BYTES_64},
    "that holds objects": {"tree": ["scalar", [["a", "<i8"], ["b", "|O"]], bytes(16)]},
    "beyond the last chunk": {"tree": TENSOR, "blobs": [["float32", [2**40, 2**40], 0]]},
    "invalid shape": {"tree": TENSOR, "blobs": [["float32", [-1], 0]]},
    "an invalid shape": {"tree": TENSOR, "blobs": [["float32", [0, 2**62, 2**62], 0]]},
    "overlap": {"tree": TENSOR, "blobs": BYTES_64 * 2},
    "invalid offset": {"tree": TENSOR, "blobs": [["uint8", [1], 3]]},
    "unknown dtype": {"tree": TENSOR, "blobs": [["qint8", [1], 0]]},
    "not there": {"tree": ["tensor", -1, 0], "blobs": BYTES_64},
    "wrong size": {"tree": ["array", "<f8", [2**40], 0], "blobs": BYTES_64},
    "quantized tensor of the wrong size": {"tree": ["quantized", "qint8", [2**40], 0, None, 1.0, 0], "blobs": BYTES_64},
    "share their data": {
        "tree": ["list", *(["quantized", "qint8", [MIB], 0, None, float(scale), 0] for scale in range(100))],
        "blobs": [["int8", [MIB], 0]],
        "sizes": MIB.to_bytes(4, "big"),
    },
    "chunk of invalid size": {"tree": 0, "sizes": (2**31).to_bytes(4, "big")},
    "one hash for each": {"tree": 0, "hashes": b"short"},
    "levels of nesting": {"tree": nested(200)},
    "unknown kind": {"tree": ["pickle", b"cos\nsystem\n"]},
    "a bare ExtType": {"tree": msgpack.ExtType(1, b"")},
    "invalid msgpack": {"tree": 0, "raw": b"\xdd\x7f\xff\xff\xff" * 500},
    "format 2": {"tree": 0, "format": 2},
}


@pytest.mark.parametrize("says", FORGERIES)
def test_an_invalid_manifest_is_refused(donor, joiner, says):
    forge(donor, **FORGERIES[says], data=bytes(64))
    with pytest.raises(p2psync.ProtocolError, match=f"peer [0-9a-f]{{6}} sent.*{says}"):
        joiner.fetch(donor.ticket)


@pytest.mark.filterwarnings("ignore:.*Sparse.*")
@pytest.mark.parametrize("index", [4, -1, 2**40])
def test_sparse_indices_out_of_range_are_refused(donor, joiner, index, monkeypatch):
    monkeypatch.setattr(manifest, "_check_decodable", lambda _: None)  # as a donor that does not check
    coo = torch.sparse_coo_tensor([[index]], [1.0], (4,), check_invariants=False)
    csr = torch.sparse_csr_tensor([0, 1], [index], [1.0], (1, 4), check_invariants=False)
    for tensor in (coo, csr):
        donor.publish(tensor)
        with pytest.raises(p2psync.ProtocolError, match="invalid sparse"):
            joiner.fetch(donor.ticket)


def test_a_chunk_that_belies_the_manifest_is_never_delivered(donor, joiner):
    forge(donor, TENSOR, BYTES_64, b"x" * 64, hashes=blake3(b"y" * 64).digest())
    target = torch.zeros(64, dtype=torch.uint8)
    with pytest.raises(p2psync.ProtocolError, match="does not match the manifest"):
        joiner.fetch(donor.ticket, into=target)
    assert not target.any()


def test_sizes_are_refused_before_they_are_allocated(donor, joiner, make_node, monkeypatch):
    chunks = 2**18  # a terabyte
    sizes = (4 * MIB).to_bytes(4, "big") * chunks
    forge(donor, TENSOR, [["uint8", [4 * MIB * chunks], 0]], sizes=sizes, hashes=bytes(32 * chunks))
    with pytest.raises(p2psync.LimitExceededError, match="offers 1.1 TB"):
        joiner.fetch(donor.ticket)
    donor.publish(noise(2))
    with pytest.raises(p2psync.LimitExceededError, match="max_state_size is 1.0 MB"):
        make_node(listen=None, max_state_size=10**6).fetch(donor.ticket)
    monkeypatch.setattr("p2psync._fetch.remote_peer.MAX_MANIFEST_BYTES", 10)
    with pytest.raises(p2psync.LimitExceededError, match="offers a manifest of"):
        joiner.fetch(donor.ticket)


def test_the_tensor_count_is_limited_on_both_sides(donor, joiner, monkeypatch):
    donor.publish(state := list(torch.zeros(3, 1)))
    monkeypatch.setattr(manifest, "MAX_TENSORS", 2)
    for action in (lambda: joiner.fetch(donor.ticket), lambda: donor.publish(state)):
        with pytest.raises(p2psync.LimitExceededError, match="3 tensors, and the limit is 2"):
            action()


def test_a_peers_text_cannot_drive_the_terminal(donor, joiner):
    donor.publish({"\x1b[2Jkey\n": torch.ones(1)}, name="\x1b[31m")
    for options in ({}, {"name": "\x1b[31m", "into": {"w": torch.ones(1)}}, {"name": "\x1b[31m", "include": "x"}):
        with pytest.raises(p2psync.SyncError, match=r"\\x1b") as caught:
            joiner.fetch(donor.ticket, **options)
        assert "\x1b" not in str(caught.value)


def _valid_manifest():
    state = {
        "t": torch.ones(2, 3),
        "a": np.ones(2, "i2,f4"),
        "s": torch.eye(2).to_sparse(),
        1: [{2}, np.int8(1), 2**70],
    }
    head, bounds, _ = manifest.draft(state)
    return manifest.finish(head, [bytes([n]) * 32 for n in range(len(bounds) - 1)])


VALID = _valid_manifest()


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, len(VALID) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_mutated_manifest_is_refused_or_describes_only_its_own_bytes(edits):
    data = bytearray(VALID)
    for position, byte in edits:
        data[position] = byte
    with contextlib.suppress(p2psync.ProtocolError):
        parsed = manifest.parse(bytes(data))
        assert all(0 <= blob.offset <= blob.offset + blob.nbytes <= parsed.bounds[-1] for blob in parsed.blobs)
