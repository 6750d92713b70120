"""What the rows on hivemind share: a process with a DHT."""

from __future__ import annotations

import contextlib
import importlib.util
import logging
import multiprocessing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bench.results import Unavailable
from netlab import Host
from p2psync._cli.bench.process import Remote

STOCK = "stock"
# A donor announces itself in the background, and a load that finds none returns nothing.
DISCOVERY_S = 60
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class HivemindPeer:
    def __init__(self, ip: str, initial_peers: list[str]) -> None:
        multiprocessing.set_start_method("fork", force=True)  # hivemind works with no other
        import hivemind

        logging.getLogger("hivemind").setLevel(logging.WARNING)
        # By default hivemind asks the local router to open a port.
        self.dht = hivemind.DHT(initial_peers, host_maddrs=[f"/ip4/{ip}/tcp/0"], nat_port_map=False, start=True)
        self.built: dict[str, Any] = {}

    def addresses(self) -> list[str]:
        return [str(address) for address in self.dht.get_visible_maddrs()]


@contextlib.contextmanager
def start_peer(kind: type[HivemindPeer], host: Host | None, *args: Any) -> Iterator[Remote]:
    """In a host of the lab, or on loopback."""
    if importlib.util.find_spec("hivemind") is None:
        raise Unavailable("hivemind is not installed: pip install '.[bench]'")
    with host.entered() if host else contextlib.nullcontext():
        peer = Remote(kind, host.ip if host else "127.0.0.1", *args)
    try:
        with peer:
            yield peer
    finally:
        remove_shared_tensors([peer.pid])


def remove_shared_tensors(pids: Iterable[int]) -> None:
    """Of processes that were killed along with the one that would have done this."""
    for pid in pids:
        for leftover in Path("/dev/shm").glob(f"torch_{pid}_*"):
            leftover.unlink(missing_ok=True)


def encoder_weights() -> str:
    """Downloaded beforehand, since the lab is offline."""
    from huggingface_hub import snapshot_download

    return snapshot_download(ENCODER, allow_patterns=["config.json", "model.safetensors", "tokenizer*", "vocab.txt"])
