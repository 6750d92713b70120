"""The same job done by hivemind's `load_state_from_peers`, with its defaults, on loopback."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import time
from collections.abc import Callable, Iterator

from bench.results import MB, Unavailable
from p2psync._cli.bench.process import Remote
from p2psync._cli.bench.states import digest, random_state

# A donor announces itself in the background, and a load that finds none returns nothing.
DISCOVERY_S = 60


class Peer:
    def __init__(self, size: int, initial_peers: list[str]) -> None:
        import hivemind

        logging.getLogger("hivemind").setLevel(logging.WARNING)
        self._tensors = list(random_state(size).values())
        # By default hivemind asks the local router to open a port.
        self._dht = hivemind.DHT(initial_peers, host_maddrs=["/ip4/127.0.0.1/tcp/0"], nat_port_map=False, start=True)
        self._averager = hivemind.DecentralizedAverager(
            self._tensors, self._dht, prefix="bench", allow_state_sharing=not initial_peers, start=True
        )

    def describe(self) -> tuple[list[str], str]:
        return [str(address) for address in self._dht.get_visible_maddrs()], digest(self._tensors)

    def load(self, expected: str) -> float:
        deadline = time.monotonic() + DISCOVERY_S
        while time.monotonic() < deadline:
            began = time.perf_counter()
            loaded = self._averager.load_state_from_peers()
            seconds = time.perf_counter() - began
            if loaded is not None:
                _metadata, tensors = loaded
                if digest(tensors) != expected:
                    raise AssertionError("hivemind loaded other bits than were served")
                return float(sum(tensor.nbytes for tensor in tensors) / seconds / MB)
            time.sleep(0.5)
        raise AssertionError("hivemind loaded nothing")

    def shutdown(self) -> None:
        """If it were only killed, it would leave its socket files behind."""
        self._averager.shutdown()
        self._dht.shutdown()


@contextlib.contextmanager
def hivemind_speed(size: int) -> Iterator[Callable[[], float]]:
    """Yield a function that loads the state once and returns MB/s."""
    if importlib.util.find_spec("hivemind") is None:
        raise Unavailable("hivemind is not installed: pip install '.[bench]'")
    with Remote(Peer, size, []) as donor:
        addresses, expected = donor.call("describe")
        with Remote(Peer, 4, addresses) as joiner:  # its own tensors play no part in a load
            yield lambda: joiner.call("load", expected)
            joiner.call("shutdown")
        donor.call("shutdown")
