"""Averaging rounds, from the trigger until the last member is done: stock hivemind beside the drop-in."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from bench.hivemind_peer import STOCK, HivemindPeer, encoder_weights, start_peer
from bench.lab import new_lab
from bench.results import MB, Result, Settings, medians
from bench.states import random_state
from bench.weights import MODEL
from netlab import Host, Link
from p2psync._cli.bench.process import Remote

OURS = "ours"
SIZE, ROUND_SIZE = 256 * MB, 128 * MB
# Under loss stock hivemind moves less than 1 MB/s.
LOSSY_SIZE = 48 * MB
LINK = Link(up_mbit=200, down_mbit=200, delay_ms=50)
TENSOR_BYTES = 4 << 20
SAMPLE_EVERY = 1009

EPOCHS = 4
TRAINED_LAYERS = 1
BATCH, TOKENS, BATCHES_PER_EPOCH, BATCH_S = 8, 32, 24, 0.3


class Member(HivemindPeer):
    _values: torch.Tensor | None = None

    def build(self, size: int, members: int) -> None:
        import hivemind

        import p2psync.hivemind

        for variant, module in ((STOCK, hivemind), (OURS, p2psync.hivemind)):
            tensors = list(random_state(size, TENSOR_BYTES).values())
            self.built[variant] = module.DecentralizedAverager(
                tensors, self.dht, prefix=variant, target_group_size=members, min_group_size=members, start=True
            )

    def build_ours(self, size: int, compression: str) -> None:
        import p2psync.hivemind

        options = {"target_group_size": 2, "min_group_size": 2, "node_options": {"compression": compression}}
        tensors = list(random_state(size, TENSOR_BYTES).values())
        self.built[OURS] = p2psync.hivemind.DecentralizedAverager(tensors, self.dht, prefix=OURS, start=True, **options)

    def use_values(self, file: str) -> None:
        """In every round from now on."""
        self._values = torch.load(file)

    def find_group(self, variant: str) -> np.ndarray[Any, Any]:
        """With new values, of which it returns a sample."""
        from hivemind.averaging.control import AveragingStage

        with self.built[variant].get_tensors() as tensors:
            for index, tensor in enumerate(tensors):
                if self._values is None:
                    tensor.add_(torch.rand(()))
                else:
                    tensor.copy_(self._values[index * len(tensors[0]) :][: len(tensor)])
        sample = self.sample(variant)
        self._step = self.built[variant].step(wait=False, require_trigger=True)
        while self._step.stage != AveragingStage.AWAITING_TRIGGER:
            time.sleep(0.05)
        return sample

    def average(self) -> None:
        self._step.allow_allreduce()
        self._step.result()

    def sample(self, variant: str) -> np.ndarray[Any, Any]:
        with self.built[variant].get_tensors() as tensors:
            return np.concatenate([tensor.numpy()[::SAMPLE_EVERY] for tensor in tensors])


class Group:
    def __init__(self, members: Sequence[Remote], size: int, compression: str | None = None) -> None:
        """With a `compression`, it has no stock averagers."""
        self._members, self._size = members, size
        self.call(*(("build", size, len(members)) if compression is None else ("build_ours", size, compression)))

    def call(self, *call: Any) -> list[Any]:
        return _all_at_once(self._members, *call)

    def speed(self, variant: str) -> float:
        """MB/s of each member's tensors."""
        mean = np.mean(self.call("find_group", variant), axis=0)
        began = time.perf_counter()
        self.call("average")
        seconds = time.perf_counter() - began
        if not np.allclose(self.call("sample", variant), mean, rtol=1e-5, atol=1e-7):
            raise AssertionError(f"the {variant} round did not leave every member with the mean")
        return self._size / seconds / MB


def _all_at_once(members: Sequence[Remote], *call: Any) -> list[Any]:
    with ThreadPoolExecutor(len(members)) as pool:
        return list(pool.map(lambda member: member.call(*call), members))


@contextlib.contextmanager
def _members(kind: type[HivemindPeer], hosts: Sequence[Host | None]) -> Iterator[list[Remote]]:
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(start_peer(kind, hosts[0], []))
        addresses = first.call("addresses")
        yield [first, *(stack.enter_context(start_peer(kind, host, addresses)) for host in hosts[1:])]


@contextlib.contextmanager
def _across_the_link(kind: type[HivemindPeer], loss: float, congestion: str = "cubic") -> Iterator[list[Remote]]:
    with new_lab() as lab:
        far = lab.host("far", link=dataclasses.replace(LINK, loss=loss), congestion=congestion)
        with _members(kind, [far, lab.host("near", congestion=congestion)]) as members:
            yield members


def loopback(settings: Settings) -> Iterator[Result]:
    for count in (2, 4):
        with _members(Member, [None] * count) as members:
            group = Group(members, min(settings.size, SIZE))
            ours, stock = medians(settings.runs, lambda: group.speed(OURS), lambda: group.speed(STOCK))  # noqa: B023
        yield Result(f"{count} peers", ours, "stock hivemind", stock, "MB/s", at_least=4)


def long_link(settings: Settings, *, loss: float, size: int, at_least: float) -> Iterator[Result]:
    """One round of each, the first, so the introductions and the handshakes count. Each peer sends its size."""
    with _across_the_link(Member, loss) as members:
        group = Group(members, min(settings.size, size))
        ours, stock = 8 * group.speed(OURS), 8 * group.speed(STOCK)
    what = f"{2 * LINK.delay_ms:g} ms, {loss:.1%} loss"
    yield Result(what, ours, "stock hivemind", stock, "Mbit/s", at_least=at_least)
    yield Result(what, ours, "the link", LINK.up_mbit, "Mbit/s")


clean_link = functools.partial(long_link, loss=0, size=SIZE, at_least=2)
lossy_link = functools.partial(long_link, loss=0.001, size=LOSSY_SIZE, at_least=10)


def _later_rounds(group: Group, settings: Settings, at_least: float) -> Iterator[Result]:
    first, *later = (8 * group.speed(OURS) for _ in range(1 + settings.runs))
    yield Result("later rounds", statistics.median(later), "the link", LINK.up_mbit, "Mbit/s", at_least=at_least)
    yield Result("the first round", first, "the link", LINK.up_mbit, "Mbit/s")


def without_bbr(settings: Settings) -> Iterator[Result]:
    """With no codec, which would find something to save in the exponents of noise."""
    with _across_the_link(Member, 0.001, "lock cubic") as members:
        yield from _later_rounds(Group(members, min(settings.size, ROUND_SIZE), "off"), settings, 0.8)


def real_gradients(settings: Settings) -> Iterator[Result]:
    size = min(settings.size, ROUND_SIZE)
    with tempfile.TemporaryDirectory() as folder, _across_the_link(Member, 0) as members:
        for number, (member, values) in enumerate(zip(members, _gradients(len(members), size // 4), strict=True)):
            torch.save(values, file := f"{folder}/{number}.pt")
            member.call("use_values", file)
        yield from _later_rounds(Group(members, size, "auto"), settings, 1)


def _gradients(count: int, values: int) -> Iterator[torch.Tensor]:
    """Of distilgpt2's blocks in float32, each on another batch. Those of its embeddings are mostly zeros."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["types"][:3000], return_tensors="pt").input_ids
    for batch in tokens.split(TOKENS, dim=1)[:count]:
        gradients = torch.autograd.grad(model(batch, labels=batch).loss, list(model.transformer.h.parameters()))
        yield torch.cat([gradient.flatten() for gradient in gradients])[:values].clone()


class Trainer(HivemindPeer):
    """Teaches a real encoder's last layer to fill in masked words of Python's reference."""

    def prepare(self, variant: str, weights: str) -> None:
        import hivemind
        from transformers import AutoModel, AutoTokenizer

        import p2psync.hivemind

        torch.set_num_threads(1)
        tokenizer = AutoTokenizer.from_pretrained(weights)
        text = " ".join(" ".join(topics[name].split()) for name in ("types", "specialnames", "compound"))
        self._tokens = torch.tensor(tokenizer.backend_tokenizer.encode(text[:50_000]).ids)
        self._mask = tokenizer.mask_token_id
        self._model = AutoModel.from_pretrained(weights).requires_grad_(False)
        self._parameters = list(self._model.encoder.layer[-TRAINED_LAYERS:].requires_grad_().parameters())
        self._optimizer = (hivemind if variant == STOCK else p2psync.hivemind).Optimizer(
            dht=self.dht,
            run_id=variant,
            params=self._parameters,
            optimizer=functools.partial(torch.optim.AdamW, lr=3e-4),
            batch_size_per_step=BATCH,
            target_batch_size=BATCH * BATCHES_PER_EPOCH,
            matchmaking_time=4,
            averaging_timeout=60,
            delay_state_averaging=False,
            averager_opts={"target_group_size": 2},
            tracker_opts={"default_refresh_period": 1, "max_refresh_period": 1},
            verbose=True,
        )
        self._rounds = 0
        log = logging.getLogger("hivemind")
        log.setLevel(logging.INFO)
        log.handlers = [handler := logging.Handler()]
        handler.emit = self._count  # type: ignore[method-assign]

    def _count(self, record: logging.LogRecord) -> None:
        self._rounds += record.getMessage() == "Averaged gradients with 2 peers"

    def train(self) -> list[float]:
        """The loss on one fixed batch, before the first epoch and after each."""
        optimizer, losses = self._optimizer, []
        while True:
            if len(losses) <= optimizer.local_epoch:
                with torch.no_grad():
                    losses.append(float(self._loss(8 * BATCH, torch.Generator().manual_seed(0))))
            if optimizer.local_epoch >= EPOCHS:
                break
            began = time.monotonic()
            self._loss(BATCH, None).backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(max(0.0, began + BATCH_S - time.monotonic()))
        if self._rounds != EPOCHS:
            raise AssertionError(f"the gradients were averaged in {self._rounds} of {EPOCHS} epochs")
        return losses

    def _loss(self, rows: int, generator: torch.Generator | None) -> torch.Tensor:
        tokens = self._tokens.unfold(0, TOKENS, 1)
        tokens = tokens[torch.randint(len(tokens), (rows,), generator=generator)]
        masked = torch.rand(tokens.shape, generator=generator) < 0.15
        hidden = self._model(tokens.masked_fill(masked, self._mask)).last_hidden_state[masked]
        return torch.nn.functional.cross_entropy(hidden @ self._model.get_input_embeddings().weight.T, tokens[masked])


def _train(variant: str) -> tuple[list[float], float]:
    weights = encoder_weights()
    with _across_the_link(Trainer, 0) as trainers:
        _all_at_once(trainers, "prepare", variant, weights)
        began = time.perf_counter()
        losses, _ = _all_at_once(trainers, "train")
        return losses, time.perf_counter() - began


def fine_tune(_: Settings) -> Iterator[Result]:
    """Each run draws its own batches, so two of ours show what the noise is."""
    (ours, seconds), (again, _), (stock, stock_seconds) = (_train(v) for v in (OURS, OURS, STOCK))
    for epoch in range(1, EPOCHS + 1):
        yield Result(f"loss after epoch {epoch}", ours[epoch], "stock hivemind", stock[epoch], "", at_most=1.02)
        yield Result(f"loss after epoch {epoch}", ours[epoch], "a second run", again[epoch], "")
    yield Result(f"{EPOCHS} epochs", seconds, "stock hivemind", stock_seconds, "s")
