"""An averager that shuts down leaves its DHT usable."""

import asyncio
import multiprocessing.connection
import threading
import time

from hivemind.utils import get_dht_time

from tests.hivemind.peer import OURS
from tests.support import wait_until


class AsksAsItEnds(OURS["plain"]):
    """It ends while the DHT is collecting the pipe on which to answer, as one in mid-round may."""

    handover_s = 0.3

    async def _shutdown(self, timeout):
        await super()._shutdown(timeout)
        is_called, challenge = threading.Event(), multiprocessing.connection.deliver_challenge

        def slowly(*arguments):
            if not is_called.is_set():
                is_called.set()
                time.sleep(self.handover_s)
            challenge(*arguments)

        multiprocessing.connection.deliver_challenge = slowly
        self.dht.get("key", return_future=True)
        self.dht.store("behind it", "value", get_dht_time() + 600, return_future=True)
        await asyncio.to_thread(is_called.wait)


class OutwaitedByItsDht(AsksAsItEnds):
    handover_s = 4


def dht_answers(peer):
    answer = peer.dht.get("key", return_future=True)
    while peer.dht.is_alive() and not answer.done():
        peer.dht.join(0.05)
    return answer.done()


def test_an_averager_that_ends_with_a_request_under_way_does_not_take_the_dht_along(make_peer, run):
    peer = make_peer()
    peer.build((OutwaitedByItsDht, "plain"), run, shutdown_timeout=60)
    peer.shut_down()
    assert peer.run(dht_answers)


def stored(peer, key):
    wait_until(lambda: peer.dht.get(key, latest=True))
    return peer.dht.get(key).value


def test_the_dht_gets_every_request_of_an_averager_that_ends(make_peer, run):
    """Each one that it missed would stop it for seconds."""
    peer = make_peer()
    peer.build((AsksAsItEnds, "plain"), run, shutdown_timeout=60)
    peer.shut_down()
    assert peer.run(stored, "behind it") == "value"
