"""`node.connect`: a donor that dials its receiver."""

import secrets

import pytest
import trio

import p2psync
from p2psync import NotAuthorizedError, UnreachableError
from p2psync._net.control.control_connection import LINK_CALL, ControlConnection
from p2psync._wire.ticket import parse_ticket
from tests.net.support import Transfer, path_of
from tests.support import MIB, assert_same, noise, rewrite, wait_until


@pytest.fixture
def receiver(make_node):
    return make_node()


@pytest.fixture
def outbound(make_node):
    return make_node(listen=None)


def test_a_donor_without_a_port_serves_the_peer_that_it_dialled(outbound, receiver):
    outbound.publish(state := noise(9))
    with pytest.raises(UnreachableError, match="node.connect"):
        receiver.fetch(outbound.ticket)
    outbound.connect(receiver.ticket)
    got = receiver.fetch(outbound.ticket)
    assert_same(got.state, state)
    assert path_of(got) == "reversed"


def test_it_works_from_trio_and_by_address():
    async def main():
        async with (
            p2psync.open_node(listen="127.0.0.1:0") as receiver,
            p2psync.open_node(listen=None, key=receiver.key) as donor,
        ):
            await donor.publish({"step": 7})
            await donor.connect(receiver.addresses[0])
            return await receiver.fetch(donor.ticket)

    assert trio.run(main).state == {"step": 7}


def test_connecting_gives_the_receiver_no_key(outbound, receiver):
    outbound.publish({})
    outbound.connect(receiver.ticket)
    with pytest.raises(NotAuthorizedError):
        receiver.fetch(rewrite(outbound.ticket, key=None))


def test_connect_fails_as_a_fetch_would(outbound, receiver):
    with pytest.raises(NotAuthorizedError, match="refused the key"):
        outbound.connect(rewrite(receiver.ticket, key=secrets.token_bytes(32)))
    receiver.close()
    with pytest.raises(UnreachableError, match="refused the connection"):
        outbound.connect(receiver.ticket)


def test_lanes_follow_the_forward_that_the_donor_dialled_and_survive_its_loss(make_node, receiver, make_proxy):
    donor, forward = make_node(listen=None, upload_limit=8 * MIB), make_proxy(receiver)
    donor.publish(state := noise(12))
    donor.connect(forward.ticket)
    transfer = Transfer(receiver, donor.ticket)
    transfer.reach(MIB)
    forward.cut()
    assert_same(transfer.result().state, state)
    assert forward.forwarded[0] > 12 * MIB


def test_the_donor_comes_back_to_a_restarted_receiver(make_node, outbound, tmp_path):
    first = make_node(identity=tmp_path / "receiver")
    outbound.publish({"step": 1})
    outbound.connect(first.ticket)
    first.close()
    second = make_node(identity=tmp_path / "receiver")
    wait_until(lambda: second._engine.network.inbound.standing(parse_ticket(outbound.ticket).public_key))
    assert second.fetch(outbound.ticket).state == {"step": 1}


def test_connecting_twice_keeps_one_link(outbound, receiver, make_proxy):
    forward = make_proxy(receiver)
    outbound.publish({})
    for _ in range(2):
        outbound.connect(forward.ticket)
    with pytest.raises(AssertionError, match="never happened"):
        wait_until(lambda: forward.connections > 2, 1)
    assert path_of(receiver.fetch(outbound.ticket)) == "reversed"


def test_the_receiver_may_be_the_one_with_the_relay(outbound, hidden):
    outbound.publish(state := noise(4))
    outbound.connect(hidden.ticket)
    got = hidden.fetch(outbound.ticket)
    assert_same(got.state, state)
    assert path_of(got) == "relayed"


def test_a_grant_sends_the_donor_to_no_loopback_port_and_ends_when_revoked(make_node, receiver):
    donor = make_node(stall_timeout=6)
    grant = donor._engine.network.keyring.grant("default")
    network = receiver._engine.network

    async def link_with(key):
        routes = network.dialer(donor._engine.network.ticket(key)).routes
        link = await ControlConnection.open(network._context, await routes.direct.open(LINK_CALL), routes)
        network._context.spawn(link.run)
        return link

    def call_back(link):
        receiver._portal.call(lambda _: link.callback(relayed=False, small_segments=False)).close()

    call_back(receiver._portal.call(lambda _: link_with(bytes.fromhex(donor.key))))
    link = receiver._portal.call(lambda _: link_with(grant))
    with pytest.raises(UnreachableError, match="at none of its addresses"):
        call_back(link)
    donor._engine.network.keyring.revoke(grant)
    with pytest.raises(UnreachableError, match="revoked|was lost"):
        call_back(link)
    wait_until(lambda: link.closed)


def test_a_receiver_dials_nothing_for_the_donor_that_it_has_linked_to(donor, receiver, monkeypatch):
    network, accepted, accept = receiver._engine.network, [], ControlConnection.accept

    async def note(context, connection):
        accepted.append(await accept(context, connection))
        return accepted[0]

    async def open_link(_):
        routes = network.dialer(parse_ticket(donor.ticket)).routes
        network._context.spawn(
            (await ControlConnection.open(network._context, await routes.direct.open(LINK_CALL), routes)).run
        )

    monkeypatch.setattr(ControlConnection, "accept", note)
    receiver._portal.call(open_link)
    wait_until(lambda: accepted)
    with pytest.raises(UnreachableError, match="does not take that request"):
        donor._portal.call(lambda _: accepted[0].callback(relayed=False, small_segments=False))
