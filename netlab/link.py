"""A site's access link, shaped by delayline.c."""

from __future__ import annotations

import subprocess
from dataclasses import dataclass
from pathlib import Path

from netlab.namespace import LabError, Namespace, run

# Deep device queues, so that a scheduling pause does not show up as loss.
_QUEUE_PACKETS = 20_000
# From this rate, packets that leave the line are merged as a network card would (GRO). One at a time, delivering
# them takes a whole core at about 750 Mbit/s, and that would be the limit that a benchmark measures.
_COALESCING_MBIT, _COALESCING_NS = 500, 200_000


@dataclass(frozen=True)
class Link:
    """A site's access link. Delay and loss apply in each direction; a rate of 0 is unlimited."""

    up_mbit: float = 0
    down_mbit: float = 0
    delay_ms: float = 0
    loss: float = 0  # probability per packet
    queue_ms: float = 50  # bottleneck buffer


class DelayLine:
    """The process that carries packets between the internet router's `port` and the `wan` of `edge`."""

    def __init__(self, internet: Namespace, port: str, edge: Namespace, link: Link, scratch: Path) -> None:
        binary = scratch / "delayline"
        if not binary.exists():
            run("cc", "-O2", "-pthread", "-o", str(binary), str(Path(__file__).with_name("delayline.c")))
        pipe = subprocess.PIPE
        self._process = internet.spawn(str(binary), "wan", port, stdin=pipe, stdout=pipe, text=True)
        self.shape(link)
        internet.iproute(
            f"link set {port} txqueuelen {_QUEUE_PACKETS}",
            f"link set wan txqueuelen {_QUEUE_PACKETS} netns {edge.ns}",
        )
        if max(link.up_mbit, link.down_mbit) >= _COALESCING_MBIT:
            for namespace, device in ((internet, port), (edge, "wan")):
                namespace.run("sh", "-c", f"echo {_COALESCING_NS} > /sys/class/net/{device}/gro_flush_timeout")

    def shape(self, link: Link) -> None:
        assert self._process.stdin and self._process.stdout
        values = link.up_mbit, link.down_mbit, link.delay_ms, link.loss, link.queue_ms
        print(*values, file=self._process.stdin, flush=True)
        if self._process.stdout.readline() != "ok\n":
            raise LabError("the delay line has stopped")
