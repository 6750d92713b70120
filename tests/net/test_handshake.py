"""What a handshake learns of its link."""

import socket

import trio
import trio.testing

from p2psync._net.sockets import Handshake


def test_a_suspension_during_a_handshake_is_not_taken_for_the_round_trip():
    clock = trio.testing.MockClock()
    ours, theirs = socket.socketpair()

    def script():
        yield b"question"
        clock.jump(3600)
        theirs.send(b"!")
        yield 1

    with ours, theirs:
        ours.setblocking(False)
        trio.run((handshake := Handshake(ours)).run, script(), clock=clock)
    assert 0 < handshake.round_trip <= 10
