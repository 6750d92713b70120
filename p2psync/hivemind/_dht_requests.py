"""The requests that an averager's process has made of its DHT, when that process ends.

For each one, the DHT's process collects a pipe from the averager's. If that is gone, the DHT serves nobody for a few
seconds per request. If it goes during the hand-over, the DHT dies.
"""

from __future__ import annotations

import contextlib
import os
from multiprocessing import resource_sharer

from hivemind.dht import DHT

# Less than hivemind's default shutdown_timeout, after which the averager is killed.
_COLLECTED_S = 3.0


def settle_requests(dht: DHT) -> None:
    """Call it last in the averager's process."""
    with contextlib.suppress(OSError):  # the DHT has ended, or is too slow
        os.kill(dht.pid, 0)
        # It takes requests in order, so any answer says that it has the earlier ones.
        dht.run_coroutine(DHT._get_p2p_daemon_listen_maddr, return_future=True).result(_COLLECTED_S)
    resource_sharer.stop()
