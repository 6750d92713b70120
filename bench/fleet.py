"""Followers and seeds, on loopback."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator

import torch
from blake3 import blake3

from bench.memory import reset_peak, status_mb
from bench.results import MB, Result, Settings, medians
from bench.states import digest, random_state
from bench.weights import bf16_weights, leading
from p2psync import Node
from p2psync._cli.bench.process import Remote

LOOPBACK = "127.0.0.1:0"
FOLLOWERS = 12
JOINERS = 3
# All the followers share this machine's cores, and must still pass an update on in about the time that real ones would.
FLEET_BYTES = 50 * MB
LARGE_BYTES = 500 * MB
SPARSE_SHARE = 0.012


def _blocks(*, before_last_step: bool = False) -> dict[str, torch.Tensor]:
    weights = bf16_weights(before_last_step=before_last_step)
    return leading({name: tensor for name, tensor in weights.items() if ".h." in name}, FLEET_BYTES)


class Trainer:
    """Takes one real AdamW step again and again, as a change of the same bits by the same amounts."""

    def __init__(self) -> None:
        before, self._state = _blocks(before_last_step=True), {name: t.clone() for name, t in _blocks().items()}
        self._change = {name: t.view(torch.int16) - before[name].view(torch.int16) for name, t in self._state.items()}
        self._node = Node(listen=LOOPBACK)
        self._node.publish(self._state)

    def ticket(self) -> str:
        return self._node.ticket

    def update(self) -> tuple[float, str]:
        """The CPU seconds from `publish` until every follower has the version, and its digest."""
        for name, tensor in self._state.items():
            tensor.view(torch.int16).add_(self._change[name])
        began = time.process_time()
        self._node.publish(self._state)
        self._node.drain()
        return time.process_time() - began, digest(self._state)


class Fleet:
    def __init__(self, stack: contextlib.ExitStack, size: int) -> None:
        self._trainer = stack.enter_context(Remote(Trainer))
        ticket, shapes = self._trainer.call("ticket"), _blocks()
        self._targets = [{name: tensor.clone() for name, tensor in shapes.items()} for _ in range(size)]
        nodes = [stack.enter_context(Node(listen=LOOPBACK)) for _ in range(size)]
        self._updates = [
            stack.enter_context(node.subscribe(ticket, into=into))
            for node, into in zip(nodes, self._targets, strict=True)
        ]
        self._apply()
        self.sent: list[int] = []

    def _apply(self) -> int:
        """What the donor sent for the version."""
        return sum(updates.wait() and updates.apply().report.sources[0].wire_bytes for updates in self._updates)

    def update(self) -> float:
        seconds, expected = self._trainer.call("update")
        self.sent.append(self._apply())
        if any(digest(target) != expected for target in self._targets):
            raise AssertionError("a follower has other bits")
        return seconds


def twelve_followers(settings: Settings) -> Iterator[Result]:
    with contextlib.ExitStack() as stack:
        fleets = Fleet(stack, FOLLOWERS), Fleet(stack, 1)
        many, one = medians(settings.runs, *(fleet.update for fleet in fleets))
    sent = [statistics.median(fleet.sent[1:]) / 1e3 for fleet in fleets]
    yield Result(f"donor's CPU, {FOLLOWERS}", 1e3 * many, "one follower", 1e3 * one, "ms", at_most=2)
    yield Result(f"donor's uplink, {FOLLOWERS}", sent[0], "one follower", sent[1], "kB", at_most=2)


def seeding_joiners(settings: Settings) -> Iterator[Result]:
    state = random_state(size := min(settings.size, LARGE_BYTES))
    expected = digest(state)

    def sent() -> float:
        with contextlib.ExitStack() as stack:
            donor, *joiners = (stack.enter_context(Node(listen=LOOPBACK)) for _ in range(1 + JOINERS))
            donor.publish(state)
            for joiner in joiners:
                if digest(joiner.fetch(donor.ticket, seed=True).state) != expected:
                    raise AssertionError("the state changed on the way")
            return sum(receiver.wire_bytes for receiver in donor.receivers()) / MB

    yield Result(
        f"donor, {JOINERS} joiners", medians(settings.runs, sent)[0], "the state", size / MB, "MB", at_most=1.2
    )


def _large(size: int) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{i}.weight": torch.randn(size // 200, generator=generator).bfloat16() for i in range(100)}


class Publisher:
    def __init__(self, size: int) -> None:
        self._state, self._node = _large(size), Node(listen=LOOPBACK)
        self._node.publish(self._state)

    def change(self, share: float) -> tuple[str, str]:
        """With a share of 0, one element."""
        for tensor in self._state.values() if share else [self._state["layers.50.weight"]]:
            tensor.view(torch.int16)[torch.randint(len(tensor), (max(1, int(share * len(tensor))),))] += 1
        self._node.publish(self._state)
        return self._node.ticket, digest(self._state)


class Worker:
    """It starts with weights of its own, so its first version is a whole copy."""

    def __init__(self, size: int, ticket: str) -> None:
        self._state = {name: tensor.zero_() for name, tensor in _large(size).items()}
        self._before = status_mb("VmRSS")
        self._updates = Node(listen=LOOPBACK).subscribe(ticket, into=self._state)
        self._updates.wait()
        self._updates.apply()
        reset_peak()
        self._began = time.process_time()

    def take(self, expected: str) -> tuple[float, float, int]:
        """The CPU seconds since the last version, the seconds that `apply` took, and the bytes on the wire."""
        self._updates.wait()
        began = time.perf_counter()
        got = self._updates.apply()
        pause, cpu = time.perf_counter() - began, time.process_time() - self._began
        if digest(self._state) != expected:
            raise AssertionError("the follower has other bits")
        self._began = time.process_time()
        return cpu, pause, got.report.wire_bytes

    def extra_mb(self) -> float:
        return status_mb("VmHWM") - self._before


def small_updates(settings: Settings) -> Iterator[Result]:
    size = min(settings.size, LARGE_BYTES)
    source, target = torch.ones(size, dtype=torch.uint8), torch.ones(size, dtype=torch.uint8)

    def hash_pass() -> float:
        began = time.process_time()
        for chunk in source.split(1 << 20):
            blake3(chunk.numpy()).digest()
        return time.process_time() - began

    def copy() -> float:
        began = time.perf_counter()
        target.copy_(source)
        return time.perf_counter() - began

    with Remote(Publisher, size) as donor, Remote(Worker, size, donor.call("change", 0)[0]) as worker:
        worker.call("extra_mb")
        taken: dict[float, list[tuple[float, float, int]]] = {0: [], SPARSE_SHARE: []}

        def update(share: float) -> float:
            taken[share].append(worker.call("take", donor.call("change", share)[1]))
            return taken[share][-1][0]

        cpu, _, hashing, copying = medians(
            settings.runs, lambda: update(0), lambda: update(SPARSE_SHARE), hash_pass, copy
        )
        extra = worker.call("extra_mb")
    _, pause, wire = map(statistics.median, zip(*taken[0][1:], strict=True))
    sparse_pause = statistics.median(pause for _, pause, _ in taken[SPARSE_SHARE][1:])
    yield Result("one element, on the wire", wire / 1e3, "allowed", 4, "kB", at_most=1)
    yield Result("one element, CPU", 1e3 * cpu, "a hash pass", 1e3 * hashing, "ms", at_most=1.3)
    yield Result("one element, apply()", 1e3 * pause, "copying the state", 1e3 * copying, "ms")
    yield Result("sparse, apply()", 1e3 * sparse_pause, "copying the state", 1e3 * copying, "ms")
    yield Result("sparse, extra memory", extra, "the state", size / MB, "MB", at_most=0.25)
