"""What runs in a `PeerProcess`: a DHT, and one optimizer or averager after another."""

import asyncio
import contextlib
import functools
import hashlib
import logging
import multiprocessing
import threading
import time

import hivemind
import psutil
import torch
import trio
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager
from hivemind.optim.state_averager import TrainingStateAverager
from hivemind.p2p import P2P, PeerID
from hivemind.utils import MPFuture, nested_flatten

import p2psync.hivemind
from p2psync.hivemind._dht_requests import settle_requests
from p2psync.hivemind._libp2p import introduction
from tests.support import wait_until

STOCK = {
    "optimizer": hivemind.Optimizer,
    "state": TrainingStateAverager,
    "plain": hivemind.DecentralizedAverager,
}
OURS = {
    "optimizer": p2psync.hivemind.Optimizer,
    "state": p2psync.hivemind.TrainingStateAverager,
    "plain": p2psync.hivemind.DecentralizedAverager,
}
ADAM = functools.partial(torch.optim.Adam, lr=0.01)
BRISK = {"matchmaking_time": 1.0, "averaging_timeout": 15.0, "next_chunk_timeout": 15.0}
TRACKER = {"min_refresh_period": 0.1, "max_refresh_period": 0.2, "default_refresh_period": 0.2}


def power_sgd(rank):
    return functools.partial(PowerSGDGradientAverager, averager_rank=rank)


def digest(tensor):
    data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
    return str(tensor.dtype), tuple(tensor.shape), hashlib.sha1(data).hexdigest()


def random_tensors(shapes, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def run_sparing_the_dht(averager, run=hivemind.DecentralizedAverager.run):
    """A stock averager's exit can stall or kill its DHT, which later tests use. Ours must see to that themselves."""
    run(averager)
    if not isinstance(averager, OURS["plain"]):
        settle_requests(averager.dht)


def add_lingering_handler(p2p, name, handler, *args, add=P2P._add_protobuf_stream_handler, **kwargs):
    """The daemon now and then drops the unread end of a stream that is closed at once, as hivemind's own are."""

    async def lingering(*request):
        async for response in handler(*request):
            yield response
        await asyncio.sleep(0.1)

    return add(p2p, name, lingering, *args, **kwargs)


class Peer(logging.Handler):
    def __init__(self, initial_peers, behind_nat=False, **dht_options):
        super().__init__()
        multiprocessing.set_start_method("fork", force=True)  # hivemind works with no other
        MPFuture.reset_backend()  # or all peers would share its locks, the frozen ones too
        STOCK["plain"].run = run_sparing_the_dht
        P2P._add_protobuf_stream_handler = add_lingering_handler
        torch.set_num_threads(1)
        self.records, self.built = [], []
        logging.getLogger("hivemind").addHandler(self)
        if behind_nat:
            p2psync.hivemind.install(behind_nat=True)
        # hivemind's default would ask the router to open a port.
        self.dht = hivemind.DHT(list(initial_peers), nat_port_map=False, wait_timeout=2, start=True, **dht_options)
        self.subject = self.averager = None
        self.stop, self.stepper = threading.Event(), None

    def emit(self, record):
        self.records.append((record.name, record.levelno, record.getMessage()))

    def log(self, *levels):
        """All of hivemind's log, or what p2psync has said in it at these levels."""
        wanted = [("hivemind.p2psync", getattr(logging, level)) for level in levels]
        return "\n".join(text for name, level, text in self.records if not levels or (name, level) in wanted)

    def addresses(self):
        return [str(address) for address in self.dht.get_visible_maddrs()]

    def id(self):
        return str(self.dht.peer_id)

    def build(self, kind, run, *, stock=False, seed=0, shapes=((64, 32), (64,)), dtype=torch.float32, **options):
        """`kind` is a key of OURS, or a class and such a key."""
        cls, kind = kind if isinstance(kind, tuple) else ((STOCK if stock else OURS)[kind], kind)
        tensors = random_tensors(shapes, seed, dtype)
        if kind == "plain":
            self.subject = self.averager = cls(tensors, self.dht, prefix=run, start=True, **options)
        else:
            self.parameters = [torch.nn.Parameter(tensor) for tensor in tensors]
            extras = random_tensors(options.pop("extras", [(5,)]), seed + 1000)
            options = {"params": self.parameters, "optimizer": ADAM, "extra_tensors": extras, **options}
            if kind == "state":
                self.subject = self.averager = cls(dht=self.dht, prefix=run, start=True, **options)
            else:
                defaults = {"target_batch_size": 1, "batch_size_per_step": 1, "tracker_opts": TRACKER, **BRISK}
                options["averager_opts"] = {"request_timeout": 0.5, **options.get("averager_opts", {})}
                self.subject = cls(dht=self.dht, run_id=run, **defaults | options)
                self.averager = self.subject.state_averager
        self.built.append(self.subject)

    def reset(self):
        self.stop_stepping()
        while self.built:
            if (subject := self.built.pop()).is_alive():
                subject.shutdown()
        self.records.clear()

    def shut_down(self):
        self.subject.shutdown()

    def set(self, **attributes):
        for name, value in attributes.items():
            setattr(self.averager, name, value)

    def await_donors(self, count, priority=None, prefix=None):
        """Wait until the DHT lists this many other peers as donors."""

        def listed():
            found = self.dht.get(f"{prefix or self.averager.prefix}.all_averagers", latest=True)
            records = found.value if found else {}
            values = [record.value for key, record in records.items() if key != self.dht.peer_id.to_bytes()]
            return sum(value is not None and priority in (None, value) for value in values) == count

        wait_until(listed, 60)  # a record whose withdrawal hivemind has missed lasts for 30 s

    def step(self, count=1, **options):
        """Train for this many epochs."""
        target = self.averager.local_epoch + count
        while self.averager.local_epoch < target:
            self.batch(**options)
        self.averager.step(wait_for_delayed_updates=True)

    def announce_epoch(self):
        """hivemind tells an epoch only if its reporter has lately seen samples, which it can miss in a quick epoch."""
        tracker, epoch = self.subject.tracker, self.subject.local_epoch

        def told():
            records = self.dht.get(tracker.training_progress_key, latest=True)
            own = records and records.value.get(tracker._local_public_key)
            return own and (own.value["epoch"], own.value["samples_accumulated"])

        if told() != (epoch, 0):
            for samples in (1, 0):
                tracker.report_local_progress(epoch, samples, update_global_samples=False)
                wait_until(lambda samples=samples: told() == (epoch, samples))

    def batch(self, **options):
        for parameter in self.parameters:
            parameter.grad = torch.randn_like(parameter)
        if self.subject is self.averager:
            self.averager.step(**{"increment_epoch": True, "optimizer_step": True, **options})
        else:
            self.subject.step()

    def keep_stepping(self, **options):
        def run():
            while not self.stop.wait(0.002):
                self.batch(**options)

        self.stop.clear()
        self.stepper = threading.Thread(target=run, daemon=True)
        self.stepper.start()

    def stop_stepping(self):
        self.stop.set()
        if self.stepper is not None:
            self.stepper.join()

    def load(self, **options):
        """What a plain averager returned, with digests for the tensors."""
        loaded = self.subject.load_state_from_peers(**options)
        return loaded and (loaded[0], [digest(tensor) for tensor in loaded[1]])

    def report(self):
        return self.subject.last_report

    def tensors(self):
        return [digest(tensor) for tensor in self.averager._averaged_tensors]

    def state(self):
        """All that a load must carry over, read without any code under test."""
        averager = self.averager
        entries = nested_flatten(averager.optimizer.state_dict())
        return {
            "epoch": averager.local_epoch,
            "model": [digest(parameter) for parameter in self.parameters],
            "optimized": [digest(p) for group in averager.optimizer.param_groups for p in group["params"]],
            "extras": [digest(tensor) for tensor in averager.extra_tensors],
            "optimizer": [digest(entry) if isinstance(entry, torch.Tensor) else entry for entry in entries],
        }

    def listening(self):
        """The TCP addresses that the trainer's own process listens on."""
        return [c.laddr for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN]

    def is_left_to_close(self, other, protocol, **options):
        """Whether that peer keeps the stream open after it has given its ticket."""
        endpoint = self.averager._endpoint

        async def ask():
            stream = await endpoint.daemon.open_stream(PeerID.from_base58(other), protocol)
            with contextlib.closing(stream):
                await introduction.take_ticket(stream, **options)
                with trio.move_on_after(0.5) as waiting, contextlib.suppress(EOFError):
                    await stream.receive(1)
            return waiting.cancelled_caught

        return endpoint.run(ask)

    def when_loaded(self, least_bytes, action, *args):
        """Run `action` once the coming load has brought this much."""

        def watch():
            while not (self.averager._last_load and self.averager._last_load.most_bytes >= least_bytes):
                time.sleep(0.005)
            action(*args)

        self.averager._last_load = None
        threading.Thread(target=watch, daemon=True).start()
