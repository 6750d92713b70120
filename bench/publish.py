"""How long `publish` holds up a training loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import torch

from bench.loopback import SMALL_TENSOR_BYTES
from bench.results import Result, Settings, medians
from bench.states import LARGE_TENSOR_BYTES, random_state
from p2psync import Node

KEEP_VERSIONS = 2


def repeated_publish(settings: Settings) -> Iterator[Result]:
    for label, tensor_bytes in (("large tensors", LARGE_TENSOR_BYTES), ("50 kB tensors", SMALL_TENSOR_BYTES)):
        publish, copy = _publish_and_copy(random_state(settings.size, tensor_bytes), settings.runs)
        yield Result(f"publish, {label}", publish, "copy_", copy, "ms", at_most=1.5)


def _publish_and_copy(state: dict[str, torch.Tensor], runs: int) -> list[float]:
    copies = {name: tensor.clone() for name, tensor in state.items()}

    def copy() -> None:
        for name, tensor in state.items():
            copies[name].copy_(tensor)

    def after_a_step(action: Callable[[], object]) -> float:
        for tensor in state.values():
            tensor.mul_(1.01)
        began = time.perf_counter()
        action()
        return 1000 * (time.perf_counter() - began)

    with Node(listen="127.0.0.1:0", keep_versions=KEEP_VERSIONS) as node:
        for _ in range(KEEP_VERSIONS):  # these allocate the buffers that later ones reuse
            node.publish(state)
        return medians(runs, lambda: after_a_step(lambda: node.publish(state)), lambda: after_a_step(copy))
