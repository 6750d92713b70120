"""Counts on the tests' simulated CUDA driver. No time is taken there, since none would be a GPU's."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from bench.fleet import LOOPBACK, SPARSE_SHARE
from bench.memory import reset_peak, status_mb
from bench.results import MB, Result, Settings, Unavailable
from bench.states import digest, random_state
from p2psync import Node
from p2psync._cli.bench.process import Remote

MOST_WAITS = 10


class Trainer:
    def __init__(self, size: int) -> None:
        self._node, self._state = Node(listen=LOOPBACK), random_state(size)

    def publish(self, step: int) -> tuple[str, str]:
        for tensor in self._state.values() if step else ():
            tensor.view(torch.int32)[step :: round(1 / SPARSE_SHARE)] += 1
        self._node.publish(self._state, step=step)
        return self._node.ticket, digest(self._state)


class Follower:
    def __init__(self, size: int, ticket: str) -> None:
        from tests.staging.fixtures import simulate

        self._driver, self._node = simulate(), Node(listen=None)
        self._model = {name: torch.empty_like(tensor, device="cuda") for name, tensor in random_state(size).items()}
        self._updates = self._node.subscribe(ticket, into=self._model)
        self._updates.wait()
        self._updates.apply()
        self._driver.torch.largest_allocation = 0
        reset_peak()
        self._before = self._driver.waits, status_mb("VmRSS")

    def take(self) -> tuple[int, float, str]:
        self._updates.wait()
        self._updates.apply()
        waits, extra = self._driver.waits - self._before[0], status_mb("VmHWM") - self._before[1]
        return waits, extra, digest({name: self._driver.torch.bytes_behind(t) for name, t in self._model.items()})

    def ready(self) -> None:
        pass


def full_gpu(settings: Settings) -> Iterator[Result]:
    try:
        import tests.staging.fixtures  # noqa: F401
    except ImportError as error:
        raise Unavailable(f"the simulated driver comes with the tests ({error})") from None
    size = settings.size
    with Remote(Trainer, size) as trainer, Remote(Follower, size, trainer.call("publish", 0)[0]) as follower:
        follower.call("ready")
        _, published = trainer.call("publish", 1)
        waits, extra, held = follower.call("take")
    if held != published:
        raise AssertionError("the follower does not hold the version that was published")
    yield Result("simulated, waits for the user's stream", waits, "allowed", MOST_WAITS, "", at_most=1)
    yield Result("simulated, extra host memory", extra, "the state", size / MB, "MB", at_most=0.25)
