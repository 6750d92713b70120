"""Fetches on loopback, where the CPU is the limit.

A donor hashes a version when it is first asked for it. So each row is given for a version that is already
hashed, as a second joiner finds it, and for a fresh one, as the first does.
"""

from __future__ import annotations

import contextlib
import math
import os
import signal
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from bench.lab import new_lab
from bench.peers import Donor, Joiner
from bench.results import MB, Result, Settings, Unavailable, fetch_speed, medians, plain_speed
from bench.scoreboard.attempt import Course
from bench.scoreboard.contenders import P2psync, P2psyncWarm, Torchft
from bench.states import LARGE_TENSOR_BYTES, random_state
from bench.stock_hivemind import hivemind_speed
from bench.torchft_env import torchft_path
from bench.weights import sample_of_trained_state
from p2psync._cli.bench.process import Remote

SMALL_TENSOR_BYTES = 50_000  # 20,000 of them in the default gigabyte


class TrainingDonor(Donor):
    """A donor whose weights change, and whose main thread can be kept busy."""

    def __init__(self, size: int, tensor_bytes: int) -> None:
        self._tensor_bytes = tensor_bytes
        self._stop = False
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_stop", True))
        super().__init__(size, "127.0.0.1:0")

    def load(self, size: int) -> Any:
        return random_state(size, self._tensor_bytes)

    def step(self) -> None:
        for tensor in self.state.values():
            tensor.mul_(1.01)
        self.publish()

    def spin(self) -> None:
        """Hold the GIL as much as Python allows, until SIGUSR1. Any other way to ask would release it."""
        while not self._stop:
            pass
        self._stop = False


class Pair:
    """A donor in another process, and a joiner in this one."""

    def __init__(self, donor: Remote) -> None:
        self._donor = donor
        self.joiner = Joiner(donor.call("ticket"), "auto")

    def speed(self, *, fresh: bool, busy: bool = False) -> float:
        """Without `fresh`, the version is the one that the call before this fetched."""
        if fresh:
            self._donor.call("step")
        if not busy:
            return fetch_speed(self.joiner)
        with ThreadPoolExecutor() as pool:
            pool.submit(self._donor.call, "spin")
            try:
                return fetch_speed(self.joiner)
            finally:
                os.kill(self._donor.pid, signal.SIGUSR1)


@contextlib.contextmanager
def _pair(size: int, tensor_bytes: int = LARGE_TENSOR_BYTES) -> Iterator[Pair]:
    with Remote(TrainingDonor, size, tensor_bytes) as donor:
        yield Pair(donor)


def against_plain_tcp(settings: Settings) -> Iterator[Result]:
    with _pair(settings.size) as pair:
        fresh, hashed, cold, plain = medians(
            settings.runs,
            lambda: pair.speed(fresh=True),
            lambda: pair.speed(fresh=False),
            lambda: fetch_speed(pair.joiner, cold=True),
            lambda: plain_speed(pair.joiner, settings.size),
        )
    yield Result("fetch, hashed", hashed, "plain TCP", plain, "MB/s", at_least=0.33)
    yield Result("fetch, fresh", fresh, "plain TCP", plain, "MB/s", at_least=0.33)
    yield Result("hashed, new node", cold, "plain TCP", plain, "MB/s", at_least=0.5)


def against_torchft(settings: Settings) -> Iterator[Result]:
    """The scoreboard's loopback, with more runs than it has time for. torchft gets the best of its settings."""
    if torchft_path() is None:
        raise Unavailable("torchft is not installed. Run: make setup")
    with Remote(_Race, settings.size) as race:
        first, warm, *theirs = race.call("speeds", settings.runs)
    yield Result("first fetch", first, "plaintext torchft", max(theirs), "MB/s", at_least=0.6)
    yield Result("warm", warm, "plaintext torchft", max(theirs), "MB/s", at_least=0.85)


class _Race:
    """In a process of its own, since contenders are forks, and a fork must find no team of threads."""

    def __init__(self, size: int) -> None:
        torch.set_num_threads(1)
        self._state = sample_of_trained_state(size)

    def speeds(self, runs: int) -> list[float]:
        entries = [(P2psync, None), (P2psyncWarm, None), *((Torchft, setting) for setting in Torchft.settings)]
        with new_lab() as lab:
            course = Course(host := lab.host("both"), host, self._state, rate=0)
            rounds = [[course.attempt(*entry, math.inf, math.inf).seconds for entry in entries] for _ in range(runs)]
        return [course.size / statistics.median(seconds) / MB for seconds in zip(*rounds, strict=True)]


def against_hivemind(settings: Settings) -> Iterator[Result]:
    with hivemind_speed(settings.size) as stock_speed, _pair(settings.size) as pair:
        fresh, hashed, stock = medians(
            settings.runs, lambda: pair.speed(fresh=True), lambda: pair.speed(fresh=False), stock_speed
        )
    yield Result("fetch, hashed", hashed, "stock hivemind", stock, "MB/s", at_least=10)
    yield Result("fetch, fresh", fresh, "stock hivemind", stock, "MB/s", at_least=10)


def busy_donor(settings: Settings) -> Iterator[Result]:
    with _pair(settings.size) as pair:
        fresh, hashed, busy_fresh, busy_hashed = medians(
            settings.runs,
            lambda: pair.speed(fresh=True),
            lambda: pair.speed(fresh=False),
            lambda: pair.speed(fresh=True, busy=True),
            lambda: pair.speed(fresh=False, busy=True),
        )
    yield Result("busy donor, hashed", busy_hashed, "idle donor", hashed, "MB/s", at_least=0.5)
    yield Result("busy donor, fresh", busy_fresh, "idle donor", fresh, "MB/s", at_least=0.5)


def small_tensors(settings: Settings) -> Iterator[Result]:
    with _pair(settings.size) as large, _pair(settings.size, SMALL_TENSOR_BYTES) as small:
        fresh, hashed, small_fresh, small_hashed = medians(
            settings.runs,
            lambda: large.speed(fresh=True),
            lambda: large.speed(fresh=False),
            lambda: small.speed(fresh=True),
            lambda: small.speed(fresh=False),
        )
    yield Result("50 kB tensors, hashed", small_hashed, "large tensors", hashed, "MB/s", at_least=0.5)
    yield Result("50 kB tensors, fresh", small_fresh, "large tensors", fresh, "MB/s", at_least=0.5)
