"""When another machine of a job is given up."""

import pytest
import trio

from p2psync._collectives.job.peer import Peer
from p2psync._node import api
from p2psync._wire.ticket import parse_ticket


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
