"""A relay on loopback: who may use it, what it sees, and its limits."""

import contextlib
import dataclasses
import logging
import secrets
import socket
import time

import pytest
import trio
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from p2psync import NotAuthorizedError, UnreachableError
from p2psync._net.dial.initiator import Initiator
from p2psync._net.relay import client, pipe, server
from p2psync._net.relay.client import RelayClient
from p2psync._wire.address import parse_address
from p2psync._wire.ticket import format_ticket, parse_ticket
from tests.net.support import Transfer, path_of
from tests.support import MIB, assert_same, noise, rewrite, wait_until


@pytest.fixture
def impatient(monkeypatch):
    """Do not wait for a peer that will never register."""
    monkeypatch.setattr(client, "COMEBACK_S", 0)


def client_for(ticket, timeout=10):
    return RelayClient(Initiator(ticket, X25519PrivateKey.generate(), b"", timeout), lambda *seen: None)


def test_a_joiner_needs_nothing_but_the_donors_ticket(hidden, joiner):
    hidden.publish(state := {"weight": noise(9)})
    got = joiner.fetch(hidden.ticket)
    assert_same(got.state, state)
    assert path_of(got) == "relayed"


def test_the_relay_forwards_only_ciphertext(hidden, joiner, monkeypatch):
    forwarded, send_all = bytearray(), pipe.send_all

    async def record(sock, data):
        forwarded.extend(data)
        await send_all(sock, data)

    monkeypatch.setattr(pipe, "send_all", record)
    hidden.publish({"a telling name": (weight := noise(0.1))})
    joiner.fetch(hidden.ticket)
    assert len(forwarded) > len(weight)
    for secret in (b"a telling name", weight[:32].numpy().tobytes(), bytes.fromhex(hidden.key)):
        assert secret not in forwarded


def test_the_relays_secret_is_no_swarm_key_and_stays_out_of_node_tickets(make_node, make_relay, tmp_path):
    relay = make_relay(identity=tmp_path / "shared")
    node = make_node(listen=None, relay=relay.ticket, identity=tmp_path / "shared")
    ticket = parse_ticket(node.ticket)
    assert len({parse_ticket(relay.ticket).key, ticket.key, ticket.relays[0].key}) == 3


def test_only_holders_of_the_ticket_can_register(make_node, relay):
    with pytest.raises(NotAuthorizedError, match="relay .* refused the key"):
        make_node(listen=None, relay=rewrite(relay.ticket, key=secrets.token_bytes(32)))


def test_a_token_does_not_register_or_probe(make_node, hidden, caplog):
    (token,) = parse_ticket(hidden.ticket).relays
    make_node(listen=None, relay=format_ticket(dataclasses.replace(token, is_relay=True)))
    assert "only lets you dial" in caplog.text
    with pytest.raises(UnreachableError, match="only lets you dial"):
        trio.run(client_for(token).probe, token.addresses[0].port, token.public_key)


def test_a_token_reaches_only_its_own_donor(make_node, relay, hidden, joiner):
    other = make_node(listen=None, relay=relay.ticket, key=hidden.key)
    other.publish({})
    with pytest.raises(UnreachableError, match="but not peer"):
        joiner.fetch(rewrite(other.ticket, relays=parse_ticket(hidden.ticket).relays))


def test_a_wrong_swarm_key_is_refused_through_the_relay(hidden, joiner):
    with pytest.raises(NotAuthorizedError, match="refused the key") as caught:
        joiner.fetch(rewrite(hidden.ticket, key=secrets.token_bytes(32)))
    assert type(caught.value) is NotAuthorizedError


def test_a_donor_that_has_left_is_reported(hidden, joiner, impatient):
    hidden.close()
    with pytest.raises(UnreachableError, match="not registered there|has just left"):
        joiner.fetch(hidden.ticket)


def test_relays_and_nodes_are_not_mistaken_for_each_other(make_node, relay, donor, joiner):
    with pytest.raises(UnreachableError, match="a relay's ticket"):
        joiner.fetch(relay.ticket)
    with pytest.raises(UnreachableError, match="is a p2psync relay, not a peer"):
        joiner.fetch(relay.addresses[0])
    for wrong in (donor.ticket, relay.addresses[0], "nonsense"):
        with pytest.raises(ValueError, match="ticket") as caught:
            make_node(relay=wrong)
        assert donor.ticket not in str(caught.value)


def test_a_fetch_outlives_a_restart_of_the_relay(make_relay, make_node, joiner, tmp_path):
    stranger = parse_ticket(make_node().ticket)  # as when two sites use the same private address
    relay = make_relay(identity=tmp_path / "relay")
    donor = make_node(listen=None, relay=relay.ticket, upload_limit=8 * MIB)
    donor.publish(state := noise(12))
    transfer = Transfer(joiner, rewrite(donor.ticket, addresses=stranger.addresses))
    transfer.reach(MIB)
    relay.close()
    time.sleep(0.7)
    assert make_relay(identity=tmp_path / "relay").ticket == relay.ticket
    assert_same(transfer.result().state, state)


def test_a_node_starts_before_its_relay_and_says_so(make_relay, make_node, joiner, tmp_path, caplog):
    relay = make_relay(identity=tmp_path / "relay")
    relay.close()
    donor = make_node(listen=None, relay=relay.ticket)
    donor.publish({"step": 1})
    (warning,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert "refused the connection" in warning.getMessage()
    make_relay(identity=tmp_path / "relay")
    assert joiner.fetch(donor.ticket).state == {"step": 1}


def test_a_second_relay_takes_over(make_relay, make_node, joiner):
    first, second = make_relay(), make_relay()
    donor = make_node(listen=None, relay=[first.ticket, second.ticket], upload_limit=8 * MIB)
    donor.publish(state := noise(12))
    transfer = Transfer(joiner, donor.ticket)
    transfer.reach(MIB)
    first.close()
    assert_same(transfer.result().state, state)


def test_a_full_relay_takes_a_peer_once_another_has_left(make_relay, make_node, joiner, caplog):
    relay = make_relay(peers=1)
    first, second = (make_node(listen=None, relay=relay.ticket) for _ in range(2))
    assert "--max-peers" in caplog.text
    second.publish({"step": 2})
    first.close()
    assert joiner.fetch(second.ticket).state == {"step": 2}


@pytest.fixture
def failed_dials(monkeypatch):
    failures, join = [], RelayClient._join

    async def noting(self, *args):
        try:
            return await join(self, *args)
        except UnreachableError as error:
            failures.append(str(error))
            raise

    monkeypatch.setattr(RelayClient, "_join", noting)
    return failures


def test_a_first_dial_waits_for_a_relay_that_is_restarting(make_relay, make_node, joiner, tmp_path, failed_dials):
    relay = make_relay(identity=tmp_path / "relay")
    donor = make_node(listen=None, relay=relay.ticket)
    donor.publish({"step": 1})
    relay.close()
    transfer = Transfer(joiner, donor.ticket)
    wait_until(lambda: failed_dials)
    make_relay(identity=tmp_path / "relay")
    assert transfer.result().state == {"step": 1}


def test_a_first_dial_waits_for_room_at_a_full_relay(make_relay, make_node, joiner, failed_dials):
    donor = make_node(listen=None, relay=make_relay(connections=2).ticket)
    donor.publish({"step": 1})
    caller = client_for(parse_ticket(donor.ticket).relays[0])
    with trio.run(lambda: caller.dial(small_segments=False)):
        transfer = Transfer(joiner, donor.ticket)
        wait_until(lambda: any("--max-connections" in failure for failure in failed_dials))
    assert transfer.result().state == {"step": 1}


def test_one_donors_callers_leave_room_for_the_others(make_relay, make_node, joiner, stack):
    relay = make_relay(connections=8)
    popular, other = (make_node(listen=None, relay=relay.ticket) for _ in range(2))
    caller = client_for(parse_ticket(popular.ticket).relays[0], timeout=3)

    async def fill():
        for _ in range(5):
            stack.enter_context(await caller.dial(small_segments=False))

    with pytest.raises(UnreachableError, match="--max-connections"):
        trio.run(fill)
    other.publish({"step": 3})
    assert joiner.fetch(other.ticket).state == {"step": 3}


def test_a_caller_with_many_lanes_leaves_room_for_the_next(make_relay, make_node, joiner, stack, monkeypatch):
    monkeypatch.setattr("p2psync._net.relay.server.FIRST_PIPES", 2)
    donor = make_node(listen=None, relay=make_relay(connections=16).ticket)
    caller, held = client_for(parse_ticket(donor.ticket).relays[0], timeout=1), []

    async def fill():
        while True:
            held.append(stack.enter_context(await caller.dial(small_segments=False)))

    with pytest.raises(UnreachableError, match="--max-connections"):
        trio.run(fill)
    donor.publish({"step": 4})
    assert len(held) == 4 and joiner.fetch(donor.ticket).state == {"step": 4}


def test_a_caller_that_asks_for_nothing_holds_few_connections(relay, hidden, make_node, stack, monkeypatch):
    monkeypatch.setattr(server, "MAX_UNDECIDED", 2)
    caller = client_for(parse_ticket(hidden.ticket).relays[0])
    *_, last = (stack.enter_context(trio.run(caller.connect).sock) for _ in range(3))
    last.settimeout(5)
    assert last.recv(1) == b""
    make_node(listen=None, relay=relay.ticket)
    assert len(relay.relay._peers) == 2


def test_the_upload_limit_holds_for_all_lanes_together(make_relay, make_node, joiner):
    donor = make_node(listen=None, relay=make_relay(upload_limit=8 * MIB).ticket)
    donor.publish(noise(8))
    began = time.monotonic()
    joiner.fetch(donor.ticket)
    assert time.monotonic() - began > 0.9


def test_a_pipe_holds_little_for_a_reader_that_has_stopped_and_ends_when_idle(monkeypatch):
    monkeypatch.setattr(pipe, "IDLE_S", 0.5)
    (writer, one), (other, reader) = socket.socketpair(), socket.socketpair()
    taken = 0

    async def main():
        nonlocal taken
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pipe.forward, one, other, None)
            while nursery.child_tasks:
                with contextlib.suppress(BlockingIOError):
                    taken += writer.send(bytes(MIB))
                await trio.sleep(0.001)

    with writer, one, other, reader:
        for sock in (writer, one, other):
            sock.setblocking(False)
        trio.run(main)
    assert pipe.BUFFER_BYTES < taken < 2 * MIB


def test_a_probe_tells_the_node_from_whatever_else_answers(relay, donor, make_node):
    member, node = client_for(parse_ticket(relay.ticket)), parse_ticket(donor.ticket)
    assert trio.run(member.probe, node.addresses[0].port, node.public_key) is None
    assert "but not peer" in trio.run(member.probe, parse_address(make_node().addresses[0]).port, node.public_key)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "refused the connection" in trio.run(member.probe, closed.getsockname()[1], node.public_key)


def test_a_relay_forgets_peers_and_pipes_that_have_gone(relay, hidden, joiner):
    hidden.publish(noise(8))
    joiner.fetch(hidden.ticket)
    wait_until(lambda: not relay.relay._busy)
    hidden.close()
    wait_until(lambda: not relay.relay._peers and not relay.relay._tokens)
