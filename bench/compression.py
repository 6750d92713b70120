"""What the codec saves on real weights, how fast it is, and whether "auto" knows when to use it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator

import torch

from bench.lab import bytes_sent, new_lab
from bench.long_link import BBR_REFUSED
from bench.results import MB, Result, Settings, Unavailable, medians
from bench.states import digest
from bench.weights import State, bf16_weights, leading, released_bf16_weights, trained_state
from netlab import Link
from p2psync import Node
from p2psync._cli.bench.process import Remote
from p2psync._codec import Codec, Element

MODES = ("auto", "on", "off")
LINKS = [Link(up_mbit=mbit, down_mbit=mbit, delay_ms=10) for mbit in (200, 1000)]
CHUNK = 1 << 20
# Far more than the CPU's caches hold.
SPEED_SIZE = 200 * MB


def _require_same(got: object, sent: object) -> None:
    if got != sent:
        raise AssertionError("the data changed on the way")


def _last_fetch(*versions: State) -> tuple[int, int]:
    """Fetch each version over the one before. For the last: bytes on the donor's interface, and raw bytes needed."""
    with new_lab() as lab, contextlib.ExitStack() as stack:
        with (host := lab.host("donor")).entered():
            donor = stack.enter_context(Node(compression="on"))
        with lab.host("joiner").entered():
            joiner = stack.enter_context(Node(listen=None, compression="on"))
        target = {name: torch.zeros_like(tensor) for name, tensor in versions[0].items()}
        for step, state in enumerate(versions):
            donor.publish(state, step=step)
            before = bytes_sent(host)
            report = joiner.fetch(donor.ticket, into=target).report
            sent = bytes_sent(host) - before
            _require_same(digest(target), digest(state))
    return sent, report.total_bytes - report.reused_bytes


def sizes(settings: Settings) -> Iterator[Result]:
    for what, build, target in (
        ("distilgpt2, bf16", bf16_weights, 0.675),
        ("SmolLM2-135M, bf16", released_bf16_weights, 0.675),
        ("fp32 with AdamW", trained_state, 0.845),
    ):
        sent, raw = _last_fetch(leading(build(), settings.size))
        yield Result(what, sent / MB, "raw", raw / MB, "MB", at_most=target)


def one_step(settings: Settings) -> Iterator[Result]:
    before, after = (leading(bf16_weights(before_last_step=early), settings.size) for early in (True, False))
    changed = sum(int((before[name].view(torch.int16) != after[name].view(torch.int16)).sum()) for name in after)
    sent, _ = _last_fetch(before, after)
    yield Result("bf16 after one step", sent / 1000, "a byte per change", changed / 1000, "kB", at_most=0.95)

    chunks, bases = (_chunks(state) for state in (after, before))
    codec, out = Codec(), memoryview(bytearray(CHUNK))
    to_encode, to_decode = (itertools.cycle(map(memoryview, bases)) for _ in range(2))

    def encode(chunk: memoryview) -> bytes:
        return codec.encode(chunk, Element(2, floating=True), next(to_encode))

    def decode(encoded: memoryview, size: int) -> memoryview:
        codec.decode(encoded, out[:size], next(to_decode))
        return out[:size]

    race = _Race(chunks, encode, decode)
    for what, speed in zip(("encode", "decode"), medians(settings.runs, race.encoding, race.decoding), strict=True):
        yield Result(f"{what} that delta", speed, "a gigabyte a second", 1000, "MB/s", at_least=1)


def _chunks(state: State) -> list[bytes]:
    data = torch.cat([tensor.flatten() for tensor in state.values()]).view(torch.uint8)
    return [chunk.numpy().tobytes() for chunk in data.split(CHUNK)]


class _Race:
    """One codec's pass over the same bytes as the other's, a piece at a time. Only the codec's calls are timed."""

    def __init__(
        self,
        pieces: list[bytes],
        encode: Callable[[memoryview], bytes],
        decode: Callable[[memoryview, int], memoryview],
    ) -> None:
        self._pieces, self._encode, self._decode = pieces, encode, decode
        self._megabytes = sum(map(len, pieces)) / MB
        self._encoded: list[bytes] = []

    def encoding(self) -> float:
        self._encoded, seconds = [], 0.0
        for piece in [bytearray(piece) for piece in self._pieces]:  # ZipNN overwrites its input
            began = time.process_time()
            encoded = self._encode(memoryview(piece))
            seconds += time.process_time() - began
            self._encoded.append(bytes(memoryview(encoded)))
        return self._megabytes / seconds

    def decoding(self) -> float:
        seconds = 0.0
        for piece, encoded in zip(self._pieces, self._encoded, strict=True):
            began = time.process_time()
            decoded = self._decode(memoryview(encoded), len(piece))
            seconds += time.process_time() - began
            _require_same(bytes(decoded), piece)
        return self._megabytes / seconds


def against_zipnn(settings: Settings) -> Iterator[Result]:
    try:
        from zipnn import ZipNN
    except ImportError:
        raise Unavailable("ZipNN is not installed: pip install --no-deps zipnn") from None

    codec, out = Codec(), memoryview(bytearray(CHUNK))

    def decode(encoded: memoryview, size: int) -> memoryview:
        codec.decode(encoded, out[:size])
        return out[:size]

    for dtype, build in (("bfloat16", bf16_weights), ("float32", trained_state)):
        state = leading(build(), min(settings.size, SPEED_SIZE))
        tensors, chunks = state.values(), _chunks(state)
        zipnn = ZipNN(bytearray_dtype=dtype, threads=1)
        element = Element(getattr(torch, dtype).itemsize, floating=True)
        ours = _Race(chunks, functools.partial(codec.encode, element=element), decode)
        # ZipNN is meant for whole tensors, yet small pieces stay in the cache. It gets the better of the two.
        theirs = [
            _Race(pieces, zipnn.compress, lambda encoded, _, zipnn=zipnn: zipnn.decompress(encoded))
            for pieces in (chunks, [tensor.view(torch.uint8).numpy().tobytes() for tensor in tensors])
        ]
        for what, measure in (("encode", _Race.encoding), ("decode", _Race.decoding)):
            speed, *others = medians(settings.runs, *(functools.partial(measure, race) for race in (ours, *theirs)))
            yield Result(f"{what} {dtype}", speed, "ZipNN", max(others), "MB/s", at_least=1)


class Donors:
    """A node for each mode, all with the same state."""

    def __init__(self, build: Callable[[], State], size: int, listen: str) -> None:
        self._state = leading(build(), size)
        self._nodes = {mode: Node(listen=listen, compression=mode) for mode in MODES}
        for node in self._nodes.values():
            node.publish(self._state)

    def offer(self) -> tuple[dict[str, str], object, int]:
        size = sum(tensor.nbytes for tensor in self._state.values())
        return {mode: node.ticket for mode, node in self._nodes.items()}, digest(self._state), size


class Joiners:
    """A new node for each fetch, so "auto" starts from knowing nothing."""

    def __init__(self, tickets: dict[str, str], expected: object, size: int) -> None:
        self._tickets, self._expected, self._size = tickets, expected, size

    def speeds(self, runs: int) -> list[float]:
        return medians(runs, *(functools.partial(self._speed, mode) for mode in MODES))

    def _speed(self, mode: str) -> float:
        # A virtual machine may hand free memory back to its host, and touching it again then costs more than the
        # fetch. Without this, a mode's speed depends on which ran before it.
        torch.zeros(self._size, dtype=torch.uint8)
        with Node(listen=None, compression=mode) as node:
            began = time.perf_counter()
            got = node.fetch(self._tickets[mode])
            seconds = time.perf_counter() - began
        _require_same(digest(got.state), self._expected)
        return got.report.total_bytes / seconds / MB


def _auto_against_both(where: str, joiners: Remote, runs: int) -> Iterator[Result]:
    auto, *forced = joiners.call("speeds", runs)
    for mode, speed in zip(MODES[1:], forced, strict=True):
        yield Result(f"auto, {where}", auto, mode, speed, "MB/s", at_least=0.95)


def auto_on_loopback(settings: Settings) -> Iterator[Result]:
    with (
        Remote(Donors, trained_state, settings.size, "127.0.0.1:0") as donors,
        Remote(Joiners, *donors.call("offer")) as joiners,
    ):
        yield from _auto_against_both("loopback", joiners, settings.runs)


def auto_on_shaped_links(settings: Settings) -> Iterator[Result]:
    bf16_weights()  # the first call downloads the model, which a host in the lab cannot do
    for link in LINKS:
        with new_lab() as lab, contextlib.ExitStack() as stack:
            with lab.host("donor", link=link, congestion=BBR_REFUSED).entered():
                donors = stack.enter_context(Remote(Donors, bf16_weights, settings.size, "0.0.0.0:0"))
            with lab.host("joiner", congestion=BBR_REFUSED).entered():
                joiners = stack.enter_context(Remote(Joiners, *donors.call("offer")))
            yield from _auto_against_both(f"{link.up_mbit:g} Mbit/s", joiners, settings.runs)
