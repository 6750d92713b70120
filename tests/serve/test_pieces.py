"""A donor sends any part of a chunk that is asked for, and nothing outside it."""

import pytest

from p2psync._node import api
from p2psync._wire import messages
from p2psync._wire.messages import Describe, Read
from p2psync._wire.ticket import parse_ticket
from tests.support import MIB, noise


@pytest.fixture
def read(donor, joiner, stack):
    donor.publish(noise(2))
    stack.callback((lane := api.of(joiner).run(api.of(joiner).dialer(parse_ticket(donor.ticket)).dial)).close)
    lane.patience = 30
    lane.send(Describe("default"))
    while not isinstance(offer := lane.receive(), messages.Offer):
        pass
    lane.receive_bytes(offer.size)

    def read(offset, length):
        lane.send(Read("default", offer.version, 1, 1, offset=offset, length=length))
        answer = lane.receive()
        return bytes(lane.receive_bytes(answer.size)) if isinstance(answer, messages.Data) else answer.code

    return read


def test_a_piece_is_those_bytes_of_the_chunk(read):
    assert read(4096, 8192) == noise(2)[MIB + 4096 : MIB + 12288].numpy().tobytes()


def test_a_piece_that_does_not_lie_within_its_chunk_is_refused(read):
    for offset, length in [(-64, 64), (0, -64), (MIB, 64), (MIB - 64, 128), (64, 0), (2**62, 2**62)]:
        assert read(offset, length) == messages.INVALID
