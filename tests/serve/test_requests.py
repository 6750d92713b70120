"""What a donor makes of a receiver's requests, in the orders that lanes can give them. No sockets."""

import pytest

from p2psync import ProtocolError
from p2psync._node import api
from p2psync._threads import Stop
from p2psync._wire import messages
from p2psync._wire.messages import MAX_ORDERED, MAX_READ, Cancel, Data, Describe, Digest, Done, Failure, Gossip, Read
from tests.fetch.ends import Asking
from tests.fetch.test_deltas import nudge, weights
from tests.support import MIB, noise


def publish(donor, state):
    donor.publish(state)
    (snapshot := api.of(donor).catalog.snapshots("default")[-1]).compute_hashes(Stop())
    return snapshot


@pytest.fixture
def version(donor):
    return publish(donor, noise(3)).version


@pytest.fixture
def receiver(donor):
    return Asking(api.of(donor).server, bytes.fromhex(donor.key))


def test_a_read_gets_exactly_its_chunks(receiver, version):
    receiver.send(5, Read("default", version, 1, 2))
    answers = receiver.receive()
    assert {(number, type(head)) for number, head, _ in answers} == {(5, Data)}
    is_same = b"".join(payload for *_, payload in answers) == noise(3)[MIB:].numpy().tobytes()
    assert is_same and [c for _, head, _ in answers for c in range(head.first, head.first + head.count)] == [1, 2]


@pytest.mark.parametrize(
    "order",
    [(-1, 1), (-1, 2), (0, 0), (2, -1), (2, 2), (3, 1), (2**62, 1), (0, MAX_READ + 1), (0, 2, (b"one",))],
    ids=str,
)
def test_a_read_of_anything_outside_the_version_is_refused(receiver, version, order):
    receiver.send(0, Read("default", version, *order))
    assert [(head.code, payload) for _, head, payload in receiver.receive()] == [(messages.INVALID, b"")]


def test_a_cancel_that_overtakes_its_read_still_cancels_that_and_no_other(receiver, version):
    receiver.send(0, Cancel())
    receiver.send(1, Read("default", version, 1, 1))
    receiver.send(0, Read("default", version, 0, 1))
    assert [number for number, *_ in receiver.receive()] == [1]


def test_a_cancel_in_mid_answer_drops_the_rest(receiver, version):
    receiver.send(0, Read("default", version, 0, 3))
    assert not receiver.receive(pieces=1)
    receiver.send(0, Cancel())
    assert not receiver.receive() and receiver.channel.outbox.is_empty


def test_a_read_that_its_done_has_overtaken_is_over_and_a_later_one_is_not(receiver, version):
    receiver.send(1, Done("default", version))
    for number in (0, 2):
        receiver.send(number, Read("default", version, 0, 1))
    assert [number for number, *_ in receiver.receive()] == [2]


def test_a_version_that_goes_in_mid_answer_is_said_to_be_gone_once_for_each_request(donor, receiver, version):
    receiver.send(0, Read("default", version, 0, 2))
    receiver.send(1, Read("default", version, 2, 1))
    receiver.send(2, Digest("default", version, 0, (0, 64)))
    assert not receiver.receive(pieces=1)
    donor.unpublish()
    answers = receiver.receive()
    receiver.work()
    assert sorted(answers + receiver.receive()) == [(number, Failure(messages.GONE), b"") for number in range(3)]
    assert receiver.channel.outbox.is_empty


@pytest.mark.parametrize("kind", ["read", "digest", "gossip", "describe", "refused", "no request"])
def test_a_receiver_that_asks_without_end_and_confirms_nothing_is_cut_off(receiver, version, kind):
    request = {
        "read": Read("default", version, 0, 3),
        "digest": Digest("default", version, 0, (0, 64)),
        "gossip": Gossip("default", version),
        "describe": Describe("default", peek=True, wait=1000),
        "refused": Read("default", b"another", 0, 1),
        "no request": Data(),
    }[kind]
    with pytest.raises(ProtocolError, match="too many"):
        for number in range(8 * MAX_ORDERED):
            receiver.send(number, request)


def test_cancels_without_end_are_not_all_remembered(receiver):
    for number in range(3 * MAX_ORDERED):
        receiver.send(number, Cancel())
    assert not receiver.session.is_cancelled(0)


def test_a_request_with_a_payload_is_refused(receiver, version):
    with pytest.raises(ProtocolError, match="payload"):
        receiver.send(0, Read("default", version, 0, 1), b"x")


def test_deltas_are_made_only_as_fast_as_they_are_taken(donor, receiver):
    class Impatient(Stop):
        def check(self):
            raise TimeoutError

    old, new = publish(donor, state := weights(1)), publish(donor, nudge(state))
    for number in range(MAX_ORDERED):
        receiver.send(number, Read("default", new.version, 0, 1, (old.hashes[0],)))
    with pytest.raises(TimeoutError):
        receiver.session._do_jobs(Impatient())
    answers = receiver.receive()
    assert 0 < len(answers) < MAX_ORDERED / 2 and all(head.deltas for _, head, _ in answers)
