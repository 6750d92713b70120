"""Fetches so short that round trips decide, beside the least that bare TCP streams can take."""

from __future__ import annotations

import contextlib
import selectors
import socket
import statistics
import threading
import time
from collections.abc import Iterator

from bench.lab import new_lab
from bench.long_link import BBR_REFUSED, DELAY_MS, MBIT
from bench.results import MB, Result, Settings
from bench.states import digest, random_state
from netlab import Link
from p2psync import Node
from p2psync._channel import learner
from p2psync._cli.bench.process import Remote
from p2psync._text import format_bytes

SIZES = (1000, MB, 4 * MB, 16 * MB, 40 * MB)
ROUND_TRIP_S = 2 * DELAY_MS / 1000
STREAMS, FIRST_FLIGHT, PORT = 32, 14_000, 7001
PAUSE_S = 1.0
# How many round trips a fetch may take beyond the bare streams: from a new node, and a second later.
COLD, WARM = 3, 2


class Sender:
    def __init__(self) -> None:
        self._node = Node(listen="0.0.0.0:0", compression="off")
        threading.Thread(target=_send_bare, args=[socket.create_server(("", PORT), backlog=256)], daemon=True).start()

    def publish(self, size: int) -> tuple[str, object]:
        self._node.publish(state := random_state(size))
        return self._node.ticket, digest(state)


def _send_bare(server: socket.socket) -> None:
    """A request on any stream asks for so many bytes. They go, a first flight at a time, wherever there is room."""
    selector, streams, left = selectors.DefaultSelector(), set(), 0
    selector.register(server, selectors.EVENT_READ)
    while True:
        for key, events in selector.select():
            if (sock := key.fileobj) is server:
                streams.add(sock := server.accept()[0])
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, FIRST_FLIGHT)
                selector.register(sock, selectors.EVENT_READ)
            elif events & selectors.EVENT_READ:
                if request := sock.recv(64):
                    left += int(request)
                else:
                    selector.unregister(sock)
                    streams.remove(sock)
                    sock.close()
            elif left:
                left -= sock.send(bytes(min(left, FIRST_FLIGHT)))
        for sock in streams:
            selector.modify(sock, selectors.EVENT_READ | (selectors.EVENT_WRITE if left else 0))


class Receiver:
    """Each method gives the seconds that it took from nothing, and again after a pause."""

    def bare(self, host: str, size: int) -> tuple[float, float]:
        with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
            began = time.perf_counter()
            streams = [stack.enter_context(socket.socket()) for _ in range(STREAMS)]
            for sock in streams:
                sock.setblocking(False)
                sock.connect_ex((host, PORT))
                selector.register(sock, selectors.EVENT_READ)
            streams[-1].setblocking(True)

            def pull(began: float) -> float:
                streams[-1].sendall(b"%d" % size)
                left = size
                while left:
                    left -= sum(len(key.fileobj.recv(1 << 20)) for key, _ in selector.select())
                return time.perf_counter() - began

            cold = pull(began)
            time.sleep(PAUSE_S)
            return cold, pull(time.perf_counter())

    def fetch(self, ticket: str, expected: object) -> tuple[float, float]:
        def pull() -> float:
            began = time.perf_counter()
            got = node.fetch(ticket)
            seconds = time.perf_counter() - began
            if digest(got.state) != expected or got.report.reused_bytes:
                raise AssertionError(f"the state did not come whole: {got.report}")
            return seconds

        learner.forget()
        with Node(listen=None) as node:
            cold = pull()
            time.sleep(PAUSE_S)
            return cold, pull()


def against_bare_streams(settings: Settings) -> Iterator[Result]:
    with new_lab() as lab, contextlib.ExitStack() as stack:
        far = lab.host("donor", link=Link(MBIT, MBIT, DELAY_MS, 0.001), congestion=BBR_REFUSED)
        with far.entered():
            sender = stack.enter_context(Remote(Sender))
        with lab.host("joiner", congestion=BBR_REFUSED).entered():
            receiver = stack.enter_context(Remote(Receiver))
        for size in (size for size in SIZES if size <= settings.size):
            offer = sender.call("publish", size)
            runs = [receiver.call("fetch", *offer) + receiver.call("bare", far.ip, size) for _ in range(settings.runs)]
            cold, warm, bare_cold, bare_warm = (
                statistics.median(run) / ROUND_TRIP_S for run in zip(*runs, strict=True)
            )
            for what, ours, bare, more in (("new node", cold, bare_cold, COLD), ("again", warm, bare_warm, WARM)):
                most = round((bare + more) / bare, 2)
                yield Result(f"{format_bytes(size)}, {what}", ours, "bare streams", bare, "trips", at_most=most)
