"""`Optimizer.load_state_from_peers`, from the call to the applied state: stock hivemind beside the drop-in.

Before every load the joiner forgets its state and its buffers, and the donor takes and hashes a new snapshot.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch

from bench.hivemind_peer import DISCOVERY_S, STOCK, HivemindPeer, encoder_weights, start_peer
from bench.lab import new_lab
from bench.results import MB, Result, Settings, medians
from bench.states import digest
from bench.weights import leading, trained_state
from netlab import Host, Link
from p2psync._cli.bench.process import Remote

DIRECT, TUNNEL = "direct", "tunnel"
LINK = Link(up_mbit=200, down_mbit=200, delay_ms=50)
# Under loss stock hivemind moves about 1 MB/s. Any smaller, and our handshakes would take most of the time.
MAX_SIZES = {0: 1000 * MB, 0.001: 200 * MB}
MEMORY_SAMPLE_S = 0.01

HOME_LINK = Link(up_mbit=100, down_mbit=100, delay_ms=10)
BATCH_S = 0.25
# A joiner gets the time of this many full downloads.
DOWNLOADS_ALLOWED = 5


def _blocks(size: int) -> dict[str, torch.Tensor]:
    """With both moments, all of them are 510 MB."""
    blocks = {name: tensor for name, tensor in trained_state().items() if ".h." in name and "exp_avg" not in name}
    return leading(blocks, size // 3)


class Peer(HivemindPeer):
    def build(self, run: str, variant: str, size: int, is_donor: bool) -> str:
        """distilgpt2's blocks and Adam's two moments, of at most `size` bytes in all. Returns their digest."""
        import hivemind

        import p2psync.hivemind

        parameters = [torch.nn.Parameter(tensor.clone()) for tensor in _blocks(size).values()]
        adam = torch.optim.Adam(parameters)
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        adam.step()
        node_options: Any = {"listen": None} if variant == TUNNEL else {}
        ours = functools.partial(p2psync.hivemind.Optimizer, node_options=node_options)
        self.built[run] = (hivemind.Optimizer if variant == STOCK else ours)(
            dht=self.dht, run_id=run, optimizer=adam, target_batch_size=1, batch_size_per_step=1
        )
        if not is_donor:
            self.built[run].state_averager.allow_state_sharing = False
            self.built[run].grad_averager.allow_state_sharing = False
            self._await_donor(f"{run}_state_averager")
        return self.digest(run)

    def load(self, run: str, variant: str) -> float:
        optimizer = self.built[run]
        began = time.perf_counter()
        optimizer.load_state_from_peers()
        seconds = time.perf_counter() - began
        if variant != STOCK:
            report = optimizer.last_report
            whole = not report.reused_bytes and report.wire_bytes > report.total_bytes / 2  # compression gains less
            if not whole or [source.path for source in report.sources] != [variant]:
                raise AssertionError(f"the whole state did not take the {variant} path: {report}")
        return seconds

    def digest(self, run: str) -> str:
        adam = self.built[run].opt
        return digest([(p, sorted(adam.state[p].items())) for p in adam.param_groups[0]["params"]])

    def forget(self, run: str, variant: str) -> None:
        optimizer = self.built[run]
        for parameter, state in optimizer.opt.state.items():
            for tensor in (parameter, *state.values()):
                tensor.detach().zero_()
        if variant != STOCK:
            optimizer.state_averager._endpoint.core.stager.trim()

    def _await_donor(self, prefix: str) -> None:
        deadline, own = time.monotonic() + DISCOVERY_S, self.dht.peer_id.to_bytes()
        while time.monotonic() < deadline:
            found = self.dht.get(f"{prefix}.all_averagers", latest=True)
            if found and any(key != own and record.value is not None for key, record in found.value.items()):
                return
            time.sleep(0.1)
        raise AssertionError("the donor never appeared in the DHT")


class Trainer(Peer, logging.Handler):
    """Fine-tunes a real encoder's layers with AdamW, at a pace that makes an epoch a third of a full download."""

    def __init__(self, ip: str, initial_peers: list[str], weights: str) -> None:
        from transformers import AutoModel

        Peer.__init__(self, ip, initial_peers)
        logging.Handler.__init__(self)
        self._model = AutoModel.from_pretrained(weights)
        self._model.embeddings.requires_grad_(False)
        self._stop = threading.Event()
        self._stop_on_averaging = False
        log = logging.getLogger("hivemind")
        log.setLevel(logging.INFO)
        log.handlers = [self]

    def emit(self, record: logging.LogRecord) -> None:
        if self._stop_on_averaging and record.getMessage() == "Averaged gradients with 2 peers":
            self._stop.set()

    def lead(self, variant: str) -> None:
        """Train in the background."""
        self._prepare(variant)
        threading.Thread(target=self._train, args=(float("inf"),)).start()
        while self.built["run"].local_epoch < 2:
            time.sleep(BATCH_S)

    def join(self, variant: str) -> tuple[bool, float]:
        """Whether this peer's gradients came to be averaged with the other's, and after how many seconds."""
        download_s = self._prepare(variant)
        self._await_donor(f"{variant}_state_averager")
        began, self._stop_on_averaging = time.monotonic(), True
        self._train(began + DOWNLOADS_ALLOWED * download_s)
        return self._stop.is_set(), time.monotonic() - began

    def _prepare(self, variant: str) -> float:
        """Returns the seconds that the link needs for the parameters and both moments."""
        import hivemind

        import p2psync.hivemind

        parameters = list(self._model.encoder.parameters())
        download_s = 3 * 8 * sum(parameter.nbytes for parameter in parameters) / (HOME_LINK.up_mbit * 1e6)
        self.built["run"] = (hivemind.Optimizer if variant == STOCK else p2psync.hivemind.Optimizer)(
            dht=self.dht,
            run_id=variant,
            params=parameters,
            optimizer=functools.partial(torch.optim.AdamW, lr=5e-6),
            batch_size_per_step=1,
            target_batch_size=round(download_s / 3 / BATCH_S),
            matchmaking_time=1.5,
            averaging_timeout=15,
            next_chunk_timeout=15,
            averager_opts={"request_timeout": 1},
            average_state_every=10**6,  # or the link would carry little else
            verbose=True,
        )
        return float(download_s)

    def _train(self, deadline: float) -> None:
        optimizer = self.built["run"]
        while not self._stop.is_set() and (began := time.monotonic()) < deadline:
            tokens = torch.randint(1000, 30_000, (1, 16))
            predicted = self._model(tokens).last_hidden_state[:, :-1] @ self._model.get_input_embeddings().weight.T
            torch.nn.functional.cross_entropy(predicted[0], tokens[0, 1:]).backward()
            optimizer.step()
            optimizer.zero_grad()
            self._stop.wait(began + BATCH_S - time.monotonic())


class Pair:
    """A donor with an optimizer of each variant, and a joiner, in two processes."""

    def __init__(self, donor: Remote, joiner: Remote, size: int) -> None:
        self._donor, self._joiner, self._size = donor, joiner, size
        self._bytes = 3 * sum(tensor.nbytes for tensor in _blocks(size).values())
        self._served: dict[str, tuple[str, str]] = {}

    def speed(self, variant: str) -> float:
        with self._joining(variant) as run:
            return float(self._bytes / self._joiner.call("load", run, variant) / MB)

    def extra_memory(self, variant: str) -> float:
        """Over the joiner's whole process tree, since stock hivemind downloads in a child. Shared pages count once."""
        with self._joining(variant) as run, ThreadPoolExecutor(1) as pool:
            root = psutil.Process(self._joiner.pid)
            tree = [root, *root.children(recursive=True)]
            before = peak = _proportional_size(tree)
            load = pool.submit(self._joiner.call, "load", run, variant)
            while not load.done():
                time.sleep(MEMORY_SAMPLE_S)
                peak = max(peak, _proportional_size(tree))
            load.result()
        return (peak - before) / MB

    def build(self, variant: str) -> None:
        """Averagers fork, which makes each page of the variants that were built before slow to write to, once."""
        if variant not in self._served:
            run = secrets.token_hex(4)
            self._served[variant] = run, self._donor.call("build", run, variant, self._size, True)
            self._joiner.call("build", run, variant, self._size, False)

    @contextlib.contextmanager
    def _joining(self, variant: str) -> Iterator[str]:
        self.build(variant)
        run, expected = self._served[variant]
        self._joiner.call("forget", run, variant)
        yield run
        if self._joiner.call("digest", run) != expected:
            raise AssertionError(f"the {variant} load did not bring the donor's state")


def _proportional_size(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


@contextlib.contextmanager
def _pair(size: int, hosts: tuple[Host, Host] | tuple[None, None] = (None, None)) -> Iterator[Pair]:
    with start_peer(Peer, hosts[0], []) as donor, start_peer(Peer, hosts[1], donor.call("addresses")) as joiner:
        yield Pair(donor, joiner, size)


def loopback(settings: Settings) -> Iterator[Result]:
    with _pair(settings.size) as pair:
        for variant in (variants := (DIRECT, TUNNEL, STOCK)):
            pair.build(variant)
        measures = [functools.partial(pair.speed, variant) for variant in variants]
        direct, tunnel, stock = medians(settings.runs, *measures)
    yield Result("load, direct", direct, "stock hivemind", stock, "MB/s", at_least=6)
    yield Result("load, libp2p only", tunnel, "stock hivemind", stock, "MB/s", at_least=2.5)


def memory(settings: Settings) -> Iterator[Result]:
    peaks = []
    for variant in (DIRECT, STOCK):
        with _pair(settings.size) as pair:  # new processes, whose allocators hold nothing from an earlier load
            peaks.append(pair.extra_memory(variant))
    yield Result("receiver's extra peak", peaks[0], "stock hivemind", peaks[1], "MB", at_most=0.6)


def long_link(settings: Settings, *, loss: float, at_least: float) -> Iterator[Result]:
    """One load of each, since the link sets the pace and stock hivemind takes minutes."""
    with new_lab() as lab:
        link = dataclasses.replace(LINK, loss=loss)
        hosts = lab.host("donor", link=link, congestion="cubic"), lab.host("joiner", congestion="cubic")
        with _pair(min(settings.size, MAX_SIZES[loss]), hosts) as pair:
            ours, stock = pair.speed(DIRECT), pair.speed(STOCK)
    what = f"{2 * LINK.delay_ms:g} ms, {loss:.1%} loss"
    yield Result(what, 8 * ours, "stock hivemind", 8 * stock, "Mbit/s", at_least=at_least)


clean_link = functools.partial(long_link, loss=0, at_least=2)
lossy_link = functools.partial(long_link, loss=0.001, at_least=15)


def _join(variant: str, weights: str) -> tuple[bool, float]:
    with new_lab() as lab:
        hosts = lab.host("donor", link=HOME_LINK), lab.host("joiner")
        with (
            start_peer(Trainer, hosts[0], [], weights) as donor,
            start_peer(Trainer, hosts[1], donor.call("addresses"), weights) as joiner,
        ):
            donor.call("lead", variant)
            joined, seconds = joiner.call("join", variant)
            return joined, seconds


def moving_run(_: Settings) -> Iterator[Result]:
    """A peer joins a run whose epoch is a third of the time that a full download takes."""
    weights = encoder_weights()
    (joined, ours), (stock_joined, stock) = (_join(variant, weights) for variant in (DIRECT, STOCK))
    against = "stock hivemind" if stock_joined else "stock, never in"
    yield Result("first gradients averaged", ours if joined else float("inf"), against, stock, "s", at_most=1)
