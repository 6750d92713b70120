"""What a peer is given when it is introduced, and what we believe of what it gives."""

import socket

import pytest
import trio
from hivemind.p2p import PeerID

from p2psync import NoStateError, NotAuthorizedError, ProtocolError
from p2psync._net.interfaces import host_id
from p2psync._packing import pack
from p2psync._wire.address import parse_address
from p2psync._wire.ticket import MAX_ADDRESSES, Ticket, format_ticket
from p2psync.hivemind._libp2p import introduction
from p2psync.hivemind._libp2p.daemon import Stream
from p2psync.hivemind._state.sharing import state_name


def introduce(peer, other, prefix):
    endpoint, protocol = peer.averager._endpoint, f"{prefix}::DecentralizedAverager.{introduction.PROTOCOL}"
    ticket = endpoint.run(lambda: endpoint.introduce(PeerID.from_base58(other), protocol))
    return ticket, state_name(protocol)


def swarm_key(peer):
    return peer.averager._endpoint.core.network.keyring.swarm_key


def test_a_grant_opens_one_run_until_sharing_stops(peers, joiner, run):
    donor, asker, _ = peers
    donor.build("plain", f"{run}other")
    donor.build("plain", run)
    asker.build("plain", run)
    other_ticket, other_name = asker.run(introduce, donor.id(), f"{run}other")
    ticket, name = asker.run(introduce, donor.id(), run)
    assert ticket.public_key == other_ticket.public_key and ticket.key != donor.run(swarm_key)
    text = format_ticket(ticket)
    assert len(joiner.fetch(text, name=name).state["tensors"]) == 2
    with pytest.raises(NoStateError):
        joiner.fetch(text, name=other_name)

    donor.set(allow_state_sharing=False)
    with pytest.raises(NoStateError, match="does not share"):
        asker.run(introduce, donor.id(), run)
    donor.set(allow_state_sharing=True)
    assert asker.run(introduce, donor.id(), run)[0].key != ticket.key
    with pytest.raises(NotAuthorizedError):
        joiner.fetch(text, name=name)

    latest = format_ticket(asker.run(introduce, donor.id(), run)[0])
    donor.shut_down()
    with pytest.raises(NotAuthorizedError):
        joiner.fetch(latest, name=name)
    assert joiner.fetch(format_ticket(other_ticket), name=other_name)


def test_a_donor_leaves_the_closing_to_the_asker(peers, run):
    donor, asker, _ = peers
    for peer in (donor, asker):
        peer.build("plain", run)
    assert asker.is_left_to_close(donor.id(), f"{run}::DecentralizedAverager.{introduction.PROTOCOL}")


def test_a_download_ends_when_sharing_stops(peers, joiner, run):
    donor, asker, _ = peers
    donor.build("plain", run, shapes=[(10_000, 1000)], node_options={"upload_limit": 8e6})
    asker.build("plain", run)
    ticket, name = asker.run(introduce, donor.id(), run)

    def stop_sharing(progress):
        if progress.done_bytes:
            donor.set(allow_state_sharing=False)

    with pytest.raises((NoStateError, NotAuthorizedError)):
        joiner.fetch(format_ticket(ticket), name=name, progress=stop_sharing)


def take(answer, remote="/ip4/203.0.113.9/tcp/4001"):
    """The ticket that we make of an answer. Nothing is dialled."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        body = answer if isinstance(answer, bytes) else pack(answer)
        theirs.sendall(len(body).to_bytes(4, "big") + body)
        ours.setblocking(False)
        return trio.run(introduction.take_ticket, Stream(ours, PeerID(b"peer"), "protocol", remote))


def offering(*addresses, host=b"far away"):
    parsed = tuple(map(parse_address, addresses))
    relay = Ticket(parsed, bytes(32), bytes(32))
    return {"ticket": format_ticket(Ticket(parsed, bytes(32), bytes(32), relays=(relay,))), "host": host}


LOCAL = ["127.0.0.1:1", "localhost:2", "127.1:3", "[::ffff:127.0.0.1]:4"]
NEVER = ["169.254.1.1:5", "[fe80::1]:6", "0.0.0.0:7", "224.0.0.1:8"]


@pytest.mark.parametrize(
    ("claims_our_host", "remote", "ports"),
    [
        (False, "/ip4/203.0.113.9/tcp/1", {9}),
        (True, "/ip4/203.0.113.9/tcp/1", {9}),
        (True, "/ip4/127.0.0.1/tcp/1/p2p/relay/p2p-circuit", {9}),
        (False, "/ip4/127.0.0.1/tcp/1", {9}),
        (True, "/ip4/127.0.0.1/tcp/1", {1, 2, 3, 4, 9}),
    ],
)
def test_loopback_is_only_for_a_peer_on_this_host_and_link_local_for_none(claims_our_host, remote, ports):
    ticket = take(offering(*LOCAL, *NEVER, "203.0.113.9:9", host=host_id() if claims_our_host else b"far away"), remote)
    assert {address.port for address in ticket.addresses} == ports
    assert {address.port for relay in ticket.relays for address in relay.addresses} == ports
    assert (ticket.host == host_id()) == (1 in ports)


def test_addresses_are_capped():
    assert len(take(offering(*(f"203.0.113.9:{port}" for port in range(1, 99)))).addresses) == MAX_ADDRESSES


@pytest.mark.parametrize(
    "answer", [b"\xc1", {"padding": bytes(20_000)}, {"ticket": 7}, {"ticket": "junk"}, {"ticket": "203.0.113.9:1"}]
)
def test_an_invalid_introduction_is_a_protocol_error(answer):
    with pytest.raises(ProtocolError):
        take(answer)
