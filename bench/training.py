"""What `TrainingSync` costs a training loop: on every step, when a peer joins, and on the wire for LoRA."""

from __future__ import annotations

import itertools
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from bench.results import Result, Settings, medians
from p2psync import Node, Progress, TrainingSync

WIDTH = 768
LAYER_BYTES = 4 * 12 * WIDTH**2
LORA_RANK = 8
STEPS_PER_RUN = 5


def _transformer(layers: int) -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True) for _ in range(layers)))


def _convolutional() -> nn.Module:
    """As many BatchNorm layers as ResNet-50 has, and far less work between them."""
    layers = ((nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(53))
    return nn.Sequential(*itertools.chain.from_iterable(layers))


def _small_tensors() -> nn.Module:
    """A deep and narrow transformer, with a thousand parameters."""
    return nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 128, batch_first=True) for _ in range(84)))


def _lora(pairs: int) -> nn.Module:
    same_base = torch.Generator().manual_seed(0)
    return nn.Sequential(*(_Adapted(*shape, same_base) for shape in [(WIDTH, 6 * WIDTH), (6 * WIDTH, WIDTH)] * pairs))


def step_overhead(settings: Settings) -> Iterator[Result]:
    for label, model, batch in (
        ("transformer", _transformer(4), torch.randn(1, 64, WIDTH)),
        ("BatchNorm", _convolutional(), torch.randn(8, 64, 16, 16)),
        ("small tensors", _small_tensors(), torch.randn(4, 64, 32)),
        ("LoRA", _lora(4), torch.randn(256, WIDTH)),
    ):
        whole, bare = _step_times(model, batch, settings.runs * STEPS_PER_RUN)
        yield Result(f"step, {label}", whole, "without the block", bare, "us", at_most=1.01)


def _step_times(model: nn.Module, batch: torch.Tensor, steps: int) -> tuple[float, float]:
    """Two steps differ by more than 1%, so each is timed with and without its entering and leaving of the block."""
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    whole, bare = [], []
    with Node(listen="127.0.0.1:0") as node:
        sync = TrainingSync(node, model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in range(1 + steps):
            began = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), batch).backward()
            entering = time.perf_counter()
            with sync.updating():
                entered = time.perf_counter()
                optimizer.step()
                scheduler.step()
                leaving = time.perf_counter()
            whole.append(time.perf_counter() - began)
            bare.append((entering - began) + (leaving - entered))
    return 1e6 * statistics.mean(whole[1:]), 1e6 * statistics.mean(bare[1:])


def joiner_pause(settings: Settings) -> Iterator[Result]:
    model = _transformer(max(1, round(settings.size / (3 * LAYER_BYTES))))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.randn(1, 4, WIDTH)
    nn.functional.mse_loss(model(batch), batch).backward()
    optimizer.step()
    tensors = [*model.state_dict().values(), *(t for state in optimizer.state.values() for t in state.values())]
    copies = [tensor.clone() for tensor in tensors]

    def copy() -> float:
        optimizer.step()
        began = time.perf_counter()
        for target, tensor in zip(copies, tensors, strict=True):
            target.copy_(tensor)
        return 1000 * (time.perf_counter() - began)

    pause, plain = medians(settings.runs, lambda: _first_pause(model, optimizer), copy)
    yield Result("pause for a joiner", pause, "copy_", plain, "ms", at_most=1.5)


def _first_pause(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    """The worst case: a new node's first joiner asks during a block, so that training waits for the whole copy."""
    asked = threading.Event()

    def notice(progress: Progress) -> None:
        if "inside an update" in progress.phase:
            asked.set()

    with ThreadPoolExecutor(1) as thread, Node(listen="127.0.0.1:0") as donor, Node(listen=None) as joiner:
        sync = TrainingSync(donor, model=model, optimizer=optimizer)
        with sync.updating():
            pass
        with sync.updating():
            fetching = thread.submit(joiner.fetch, donor.ticket, include="step", progress=notice)
            if not asked.wait(60):
                raise AssertionError("the joiner never asked")
            optimizer.step()
            leaving = time.perf_counter()
        pause = time.perf_counter() - leaving
        if fetching.result().step != sync.step:
            raise AssertionError("the joiner did not get the state at the block's end")
    return 1000 * pause


class _Adapted(nn.Module):
    def __init__(self, inputs: int, outputs: int, same_base: torch.Generator) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        for parameter in self.base.parameters():
            parameter.normal_(std=inputs**-0.5, generator=same_base)
        self.down, self.up = nn.Linear(inputs, LORA_RANK, bias=False), nn.Linear(LORA_RANK, outputs, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def lora_join(settings: Settings) -> Iterator[Result]:
    def start(node: Node) -> tuple[nn.Module, torch.optim.Optimizer, TrainingSync]:
        model = _lora(max(1, settings.size // LAYER_BYTES))
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, TrainingSync(node, model=model, optimizer=optimizer)

    # Compression could hide bytes that should not have travelled.
    with Node(listen="127.0.0.1:0", compression="off") as donor, Node(listen=None, compression="off") as joiner:
        model, optimizer, sync = start(donor)
        model(torch.randn(4, WIDTH)).square().mean().backward()
        with sync.updating():
            optimizer.step()
        trainable = sum(p.nbytes + sum(t.nbytes for t in state.values()) for p, state in optimizer.state.items())
        manifest = joiner.fetch(donor.ticket, include="step").report.wire_bytes
        moved = start(joiner)[-1].load(donor.ticket).report.wire_bytes
    yield Result(
        "LoRA, less manifest", (moved - manifest) / 1e3, "trainable state", trainable / 1e3, "kB", at_most=1.05
    )
