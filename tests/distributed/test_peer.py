"""When another machine of a job is given up."""

import dataclasses

import pytest
import trio

from p2psync import SyncError
from p2psync._collectives.job.job import Job
from p2psync._collectives.job.messages import Roster
from p2psync._collectives.job.peer import Peer
from p2psync._node import api
from p2psync._wire.messages import Attach
from p2psync._wire.ticket import parse_ticket
from tests.distributed.ranks import take_seat, together
from tests.support import wait_until


@pytest.mark.parametrize("place", [0, 1], ids=["the first machine", "one in the roster"])
def test_a_node_without_a_job_is_waited_for_only_if_the_job_is_yet_to_begin(make_node, place):
    """One that left between the roster and our first call would otherwise keep us from ever forming, or leaving."""
    core, jobless = api.of(make_node(stall_timeout=1)), make_node()

    async def dial():
        peer = Peer(core.settings, None, pytest.fail, pytest.fail, pytest.fail)
        peer.place = place
        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(peer.run, core.network.dialer(parse_ticket(jobless.ticket)))
                while not (peer.is_absent or "is in no job" in str(peer.silence())):
                    await trio.sleep(0.01)
                peer.close()
        return peer.is_absent

    assert core.run(dial) == (place == 0)


def test_a_machine_that_gives_up_as_the_roster_arrives_calls_nobody(make_node, monkeypatch):
    """It would dial for ever, and take its own place in the next job."""
    running, run, receive = set(), Peer.run, Job._receive_in_trio

    async def run_noted(peer, dialer):
        running.add(peer)
        await run(peer, dialer)
        running.remove(peer)

    def receive_too_late(job, peer, message):
        if isinstance(message, Roster) and message.place == 2:
            job.fail(SyncError("its time has run out."))
            job._release()
        receive(job, peer, message)

    monkeypatch.setattr(Peer, "run", run_noted)
    monkeypatch.setattr(Job, "_receive_in_trio", receive_too_late)
    nodes = [make_node(stall_timeout=1) for _ in range(3)]
    seats = together(lambda rank: take_seat(nodes[rank], nodes[0].ticket if rank else None, 3, rank), range(3))
    assert "has run out" in str(seats[2])
    for node in nodes:
        for hook in list(api.of(node).close_hooks):
            api.of(node).run(hook)
    wait_until(lambda: not running)


def test_the_time_that_a_first_connection_took_is_no_silence(make_node):
    """A tunnel between far machines can take longer to open than a short stall timeout, and is given twice that."""
    peer = Peer(api.of(make_node(stall_timeout=2)).settings, None, pytest.fail, pytest.fail, pytest.fail)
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
        peer = Peer(core.settings, None, pytest.fail, pytest.fail, lambda *_: failed.set())
        dialer = core.network.dialer(dataclasses.replace(parse_ticket(stranger.ticket), key=bytes(32)))
        dialer.close = lambda: events.append("dialer")
        with trio.fail_after(30):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(peer.run, dialer)
                await failed.wait()
                events.append("peer")
                peer.close()

    core.run(dial)
    assert events == ["peer", "dialer"]
