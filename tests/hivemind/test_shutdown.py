"""An averager that shuts down leaves its DHT usable."""

import asyncio
import multiprocessing.connection
import threading
import time

from tests.hivemind.peer import OURS


class AsksAsItEnds(OURS["plain"]):
    """It ends while the DHT is collecting the pipe on which to answer, as one in mid-round may."""

    async def _shutdown(self, timeout):
        await super()._shutdown(timeout)
        is_called, challenge = threading.Event(), multiprocessing.connection.deliver_challenge

        def slowly(*arguments):
            if not is_called.is_set():
                is_called.set()
                time.sleep(1)
            challenge(*arguments)

        multiprocessing.connection.deliver_challenge = slowly
        self.dht.get("key", return_future=True)
        await asyncio.to_thread(is_called.wait)


def dht_answers(peer):
    answer = peer.dht.get("key", return_future=True)
    while peer.dht.is_alive() and not answer.done():
        peer.dht.join(0.05)
    return answer.done()


def test_an_averager_that_ends_with_a_request_under_way_does_not_take_the_dht_along(make_peer, run):
    peer = make_peer()
    peer.build((AsksAsItEnds, "plain"), run)
    peer.shut_down()
    assert peer.run(dht_answers)
