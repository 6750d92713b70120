"""When another machine of a job is given up."""

import dataclasses

import pytest
import trio

from p2psync._collectives.job.peer import Peer
from p2psync._node import api
from p2psync._wire.messages import Attach
from p2psync._wire.ticket import parse_ticket


def test_a_node_that_is_not_in_the_job_is_given_up(make_node):
    """One that left between the roster and our first call would otherwise keep us from ever forming, or leaving."""
    core, jobless = api.of(make_node(stall_timeout=1)), make_node()

    async def dial():
        peer = Peer("job", core.settings, None, pytest.fail, pytest.fail, pytest.fail)
        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(peer.run, core.network.dialer(parse_ticket(jobless.ticket)))
                while not peer.silence():
                    await trio.sleep(0.01)
                nursery.cancel_scope.cancel()
        return peer.silence()

    assert "is not in this job" in str(core.run(dial))


def test_the_time_that_a_first_connection_took_is_no_silence(make_node):
    """A tunnel between far machines can take longer to open than a short stall timeout, and is given twice that."""
    peer = Peer("job", api.of(make_node(stall_timeout=2)).settings, None, pytest.fail, pytest.fail, pytest.fail)
    peer.channel.quiet = 3.0
    assert peer.silence() is None
    peer.channel.attach(Attach(b"origin", b"", False, False))
    assert peer.silence() is None
    peer.channel.quiet = 2.0
    assert "has not answered for 2 s" in str(peer.silence())


def test_a_dialer_is_closed_with_its_peer_even_if_the_channel_gave_up_earlier(make_node):
    """The pulse goes on dialling, which can start a search for a better path that only closing the dialer ends."""
    core, stranger, events = api.of(make_node()), make_node(), []

    async def dial():
        failed = trio.Event()
        peer = Peer("job", core.settings, None, pytest.fail, pytest.fail, lambda *_: failed.set())
        dialer = core.network.dialer(dataclasses.replace(parse_ticket(stranger.ticket), key=bytes(32)))
        dialer.close = lambda: events.append("dialer")
        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(peer.run, dialer)
                await failed.wait()
                events.append("peer")
                nursery.cancel_scope.cancel()

    core.run(dial)
    assert events == ["peer", "dialer"]
