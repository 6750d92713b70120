"""The ways in which a state travels. Each peer has one object of each scenario, for as long as it lives."""

import contextlib
import datetime
import io
import shutil
import time

import safetensors.torch
import torch
import torch.distributed as dist

import p2psync
import p2psync.distributed
from p2psync._delivery.layouts import ShardLayout
from p2psync._delivery.plan import Overwrite
from p2psync._delivery.writes import plan_writes
from p2psync._format.manifest import Divisible
from p2psync._mirror.offering import Offering
from p2psync._mirror.output import Output
from p2psync._node import api
from tests.checkpoints.support import read, update
from tests.soak.states import KIB, are_equal, copied, state_at, step_of


class Fetch:
    """Of the peers that take part, the first are the donors and the last the receivers."""

    peers, donors, receivers = 2, 1, 1
    needs = any
    """Which of the donors must be well for a receiver to succeed."""
    later_versions = 0
    """How many the donors publish during the transfer."""
    immune = ()
    """The faults that have nothing to act on."""

    def __init__(self, node, folder, device, place):
        self.node, self.folder, self.device, self.place = node, folder, device, place
        self.name = type(self).__name__
        self.target = copied(state_at(0), device)

    def offer(self, step):
        self.node.publish(copied(state_at(step), self.device), step=step, name=self.name)

    def receive(self, tickets, rng, last, timeout):
        """Yields each step that the target should then hold. The donors publish none after `last`."""
        options = self._where(rng) | {"catch_up": rng.random() < 0.3}
        yield self._take(self.node.fetch(tickets, timeout=timeout, **options))

    def holds(self):
        """The target's step. It fails if there is none that the target has whole."""
        return step_of(self.target)

    def glance(self):
        """What a signal handler that saves a checkpoint would find."""
        self.holds()

    def end(self):
        """After each transfer, once the receiver takes no more signals."""

    def _where(self, rng):
        return {"name": self.name} | ({"into": self.target} if rng.random() < 0.7 else {"device": self.device})

    def _take(self, got):
        self.target = got.state
        return got.step


class ManyDonors(Fetch):
    peers, donors = 4, 3


class Reseeding(Fetch):
    peers, receivers = 4, 3

    def receive(self, tickets, rng, last, timeout):
        time.sleep(rng.choice([0, 0, 0.15]))
        yield self._take(self.node.fetch(tickets, timeout=timeout, seed=rng.random() < 0.5, **self._where(rng)))


class Following(Fetch):
    peers, receivers, later_versions = 3, 2, 2

    def __init__(self, node, folder, device, place):
        super().__init__(node, folder, "cpu" if place else device, place)  # the fake GPU cannot write a patch

    def receive(self, tickets, rng, last, timeout):
        options = self._where(rng) | {"seed": rng.random() < 0.2}
        if rng.random() < 0.5:
            versions = self.node.follow(tickets, timeout=timeout, **options)
        else:
            versions = self._subscribe(tickets, timeout, options)
        with contextlib.closing(versions):
            for got in versions:
                yield self._take(got)
                if got.step == last:
                    return

    def _subscribe(self, tickets, timeout, options):
        with self.node.subscribe(tickets, **options) as updates:
            while updates.wait(timeout):
                if got := updates.apply():
                    yield got
        raise p2psync.StalledError("the wait timed out")


class Training(Fetch):
    """A live run, whose weights, momentum and scheduler all tell the step."""

    later_versions = 2

    def __init__(self, node, folder, device, place):
        self.model = torch.nn.ParameterDict({"w": torch.zeros_like(state_at(0)["weights"][:2048])})
        for name in ("frozen", "sparse", "bias0", "step"):
            self.model.register_buffer(name, state_at(0)[name].clone())
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ConstantLR(self.optimizer)
        self.model["w"].grad = torch.zeros_like(self.model["w"])
        self.optimizer.step()
        self._write(0)
        parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self.sync = p2psync.TrainingSync(node, name="Training", **parts)

    def _tensors(self):
        moments = self.optimizer.state[self.model["w"]]
        return self.model.state_dict() | {name: moments[name] for name in ("exp_avg", "exp_avg_sq")}

    def _expected(self, step):
        state = state_at(step)
        thirds = dict(zip(("w", "exp_avg", "exp_avg_sq"), state["weights"].chunk(3), strict=True))
        return thirds | {name: state[name] for name in ("frozen", "sparse", "bias0", "step")}

    def _write(self, step):
        """Slowly, so that a snapshot that did not wait for it would be torn."""
        expected = self._expected(step)
        for name, tensor in self._tensors().items():
            tensor.copy_(expected[name])
            time.sleep(0.002)
        self.scheduler.last_epoch = step

    def offer(self, step):
        with self.sync.updating():
            self._write(step)
            self.sync.step = step - 1

    def receive(self, tickets, rng, last, timeout):
        yield self.sync.load(tickets, timeout=timeout, catch_up=rng.random() < 0.3).step

    def holds(self):
        step = step_of(self._tensors(), self._expected)
        assert self.sync.step == self.scheduler.last_epoch == step, "the counters are not the tensors' step"
        return step


class Resharding(Fetch):
    """Two ranks hold the rows. One receiver takes whole tensors, and the other a third of the columns."""

    peers, donors, receivers = 4, 2, 2
    needs = all

    def __init__(self, *args):
        super().__init__(*args)
        self.target = copied(self._expected(0), self.device)

    def _expected(self, step):
        cut = (lambda tensor: tensor.chunk(3, 1)[1].contiguous()) if self.place == 3 else (lambda tensor: tensor)
        return {name: cut(tensor) for name, tensor in state_at(step).items()}

    def offer(self, step):
        state = state_at(step)
        layouts = {name: ShardLayout(tuple(t.shape), ("Shard(0)",), (2,), (self.place,)) for name, t in state.items()}
        header = {"format": 1, "parts": {}, "shards": {name: layout._asdict() for name, layout in layouts.items()}}
        shards = copied({name: tensor.chunk(2)[self.place] for name, tensor in state.items()}, self.device)
        self.node.publish(Divisible(shards | {"training_sync": header}), step=step, name=self.name)

    def plan(self, skeleton):
        """As the destination of a fetch, the way that a rank's `TrainingSync` is."""
        wholes = {name: ShardLayout(tuple(t.shape), ("Shard(1)",), (3,), (1,)) for name, t in state_at(0).items()}
        return plan_writes(
            {name: Overwrite(skeleton[name].cut(wholes[name].box), self.target[name]) for name in wholes}
        )

    def receive(self, tickets, rng, last, timeout):
        if self.place == 3:
            request = api.Request(peers=tickets, name=self.name, destination=self, rank=(1, 3), timeout=timeout)
            yield api.of(self.node).fetch(request).step
        else:
            yield self.node.fetch(",".join(tickets), name=self.name, into=self.target, timeout=timeout).step

    def holds(self):
        return step_of(self.target, self._expected)


class Folder(Fetch):
    """What `serve --from-disk` and `fetch --force` do, on nodes that outlive the command."""

    def __init__(self, node, folder, device, place):
        self.node, self.folder, self.offering = node, folder, Offering(node)

    def offer(self, step):
        (source := self.folder / f"checkpoint-{step}").mkdir(exist_ok=True)
        state = copied(state_at(step), "cpu")
        torch.save({"weights": state.pop("weights")}, saved := io.BytesIO())
        (source / "optimizer.pt").write_bytes(saved.getvalue())
        (source / "model.safetensors").write_bytes(safetensors.torch.save(state))
        (source / "config.json").write_text(f'{{"step": {step}}}')
        checkpoint = read(source, share=0)
        assert checkpoint.is_on_disk
        self.offering.publish(checkpoint, step)
        self.offering.sweep()
        shutil.rmtree(source, ignore_errors=True)  # as a trainer deletes its old checkpoints

    def receive(self, tickets, rng, last, timeout):
        output = Output(self.folder / "copy", replace=True)
        yield update(self.node, tickets, output, trust=rng.random() < 0.5, timeout=timeout).step

    def holds(self):
        if not (copy := self.folder / "copy").exists():
            return 0
        assert len(list(copy.iterdir())) == 3
        weights = safetensors.torch.load((copy / "model.safetensors").read_bytes())
        step = step_of(weights | torch.load(io.BytesIO((copy / "optimizer.pt").read_bytes())))
        assert (copy / "config.json").read_text() == f'{{"step": {step}}}'
        return step


class Collectives(Fetch):
    """Three ranks form a job, make five collectives, and leave. Each output is exact, or else as it was."""

    peers, receivers = 3, 3
    immune = ("full_disk", "new_versions")
    needs = None  # every rank

    def __init__(self, node, folder, device, place):
        self.node, self.device, self.place = node, device, place
        self._step, self._calls = 0, []

    def offer(self, step):
        pass

    def receive(self, tickets, rng, last, timeout):
        rank, patience = self.place, datetime.timedelta(seconds=2 * api.of(self.node).settings.stall_timeout)
        join = tickets[0] if rank else None
        p2psync.distributed.init_process_group(self.node, world_size=3, join=join, rank=rank, timeout=patience)
        group = dist.new_group()  # which has no timeout to end a hang
        given = [
            state_at(last + other)["weights"].view(-1)[: (96 if last % 4 == 0 else 12) * KIB] for other in range(3)
        ]
        total, own = given[0] + given[1] + given[2], given[rank].clone().to(self.device)
        for collective, before, after in [
            (dist.all_reduce, given[rank], total),
            (lambda out, **_: group.broadcast(out, 1), given[rank], given[1]),  # dist.broadcast wants a real GPU
            (lambda out, **how: dist.all_gather_into_tensor(out, own, **how), None, torch.cat(given)),
            (lambda out, **how: dist.reduce_scatter_tensor(out, own, **how), None, total.chunk(3)[rank]),
            (
                lambda out, **how: dist.all_to_all_single(out, own, **how),
                None,
                torch.cat([values.chunk(3)[rank] for values in given]),
            ),
        ]:
            before = torch.zeros_like(after) if before is None else before
            out = before.clone().to(self.device)
            self._calls.append((work := collective(out, group=group, async_op=True), out, before, after))
            if rng.random() < 0.5:
                work.wait(timeout and datetime.timedelta(seconds=timeout + 1e-3))
        for work, *_ in self._calls:
            work.wait(timeout and datetime.timedelta(seconds=timeout + 1e-3))
        self._step = last
        yield last

    def holds(self):
        return self._step

    def end(self):
        if dist.is_initialized():
            dist.destroy_process_group()
        while self._calls:
            work, out, before, after = self._calls.pop()
            with contextlib.suppress(p2psync.SyncError):
                work.wait()
            assert are_equal(out, after if work.is_success() else before), f"an output is wrong: {work.exception()}"


SCENARIOS = {
    kind.__name__: kind for kind in (Fetch, ManyDonors, Reseeding, Following, Training, Resharding, Folder, Collectives)
}
