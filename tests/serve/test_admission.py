"""Who gets a lane, and what a lane can be used for."""

import collections
import os

import pytest

import p2psync
from p2psync._node import api
from p2psync._serve.admission import MAX_LANES, Admission
from p2psync._wire import messages
from p2psync._wire.messages import Attach, Data, Failure, Got, Open

SWARM = b"swarm"
Seat = collections.namedtuple("Seat", "key peer_key number")


def take_all(admission, key, peer=None):
    seats = (Seat(key, peer or os.urandom(32), number) for number in range(MAX_LANES))
    return sum(admission.admit(seat, lambda _: False) for seat in seats)


def test_one_grant_cannot_take_every_lane_under_many_static_keys():
    admission = Admission(SWARM)
    assert take_all(admission, b"greedy") == MAX_LANES * 3 // 4
    assert take_all(admission, b"another") > 16


def test_all_grants_together_leave_lanes_to_the_swarm_key():
    admission = Admission(SWARM)
    for number in range(20):
        take_all(admission, bytes([number]))
    assert take_all(admission, SWARM) == MAX_LANES // 8


@pytest.mark.parametrize("key", [SWARM, b"grant"])
def test_one_receiver_gets_128_lanes_and_leaves_two_to_each_other(key):
    admission = Admission(SWARM)
    assert [take_all(admission, key, peer) for peer in (b"first", b"second")] == [128, 2]


@pytest.fixture
def dial(donor, joiner, stack):
    def dial(key):
        dialer = api.of(joiner).dialer(api.of(donor).ticket(key))
        stack.callback((lane := api.of(joiner).run(dialer.dial)).close)
        lane.patience = 30
        return lane

    return dial


def ask(lane, message):
    lane.send(message)
    return lane.receive()


def assert_closed(lane):
    with pytest.raises((EOFError, ConnectionError)):
        lane.receive()


def test_revoking_a_grant_closes_its_lanes_and_no_others(donor, dial):
    donor.publish(1)
    revoked, kept = (api.of(donor).grant("default") for _ in range(2))
    lanes = [dial(key) for key in (revoked, revoked, kept)]
    assert all(isinstance(ask(lane, Attach(bytes(8))), Attach) for lane in lanes)
    api.of(donor).revoke(revoked)
    assert_closed(lanes[0])
    assert_closed(lanes[1])
    assert isinstance(ask(lanes[2], Got(0, ask=True)), Got)


async def greet(member, lane):
    await lane.run(lambda: (lane.send(Data(len(member))), lane.receive()))


def test_a_service_is_reached_by_its_grant_or_by_name_under_the_swarm_key(donor, dial):
    services = api.of(donor).server.services
    swarm = bytes.fromhex(donor.key)
    assert ask(dial(swarm), Open("greeter")) == Failure(messages.NO_SERVICE)
    services.register("greeter", greet)
    services.register("private", greet, grants_only=True)
    with pytest.raises(ValueError, match="already has a service"):
        services.register("greeter", greet)
    granted = dial(key := services.grant("greeter", b"bob"))
    assert granted.receive() == Data(3)
    assert ask(dial(swarm), Open("private")) == Failure(messages.NO_SERVICE)
    named = dial(swarm)
    assert (ask(named, Open("greeter")), named.receive()) == (Open("greeter"), Data(32))
    assert ask(dial(api.of(donor).grant("default")), Open("greeter")) == Failure(messages.NO_SERVICE)
    services.unregister("greeter")
    assert_closed(granted)
    assert_closed(named)
    with pytest.raises(p2psync.NotAuthorizedError):
        dial(key)
