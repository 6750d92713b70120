"""The same job done by hivemind's `load_state_from_peers`, with its defaults, on loopback."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from bench.hivemind_peer import DISCOVERY_S, HivemindPeer, start_peer
from bench.results import MB
from bench.states import digest, random_state


class Peer(HivemindPeer):
    def __init__(self, ip: str, initial_peers: list[str], size: int) -> None:
        import hivemind

        super().__init__(ip, initial_peers)
        self._tensors = list(random_state(size).values())
        self._averager = hivemind.DecentralizedAverager(
            self._tensors, self.dht, prefix="bench", allow_state_sharing=not initial_peers, start=True
        )

    def describe(self) -> tuple[list[str], str]:
        return self.addresses(), digest(self._tensors)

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


@contextlib.contextmanager
def hivemind_speed(size: int) -> Iterator[Callable[[], float]]:
    """Yield a function that loads the state once and returns MB/s."""
    with start_peer(Peer, None, [], size) as donor:
        addresses, expected = donor.call("describe")
        with start_peer(Peer, None, addresses, 4) as joiner:  # its own tensors play no part in a load
            yield lambda: joiner.call("load", expected)
