"""One gloo rank of a sharded run. It takes commands from the test over a pipe."""

import hashlib
import time
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import p2psync
from p2psync._delivery.shards import local
from p2psync._format.tree import leaves
from p2psync._node import api
from tests.training.runs import Box, Ema, Run

WIDTH = 33  # two ranks get shards of different sizes


class Fussy(Box):
    refuses = False

    def load_state_dict(self, state):
        if self.refuses:
            self.refuses = False
            raise ValueError("not today")
        super().load_state_dict(state)


def mlp(sharding=None, width=WIDTH):
    """One model under any sharding. It has tied weights, a frozen layer, and a layer of one row."""
    layers = [nn.Linear(width, 36), nn.Tanh(), nn.Linear(36, width), nn.Linear(width, 1), nn.Linear(1, width)]
    model = nn.Sequential(*layers, *(nn.Linear(width, width) for _ in range(3)))
    model[6].weight = model[5].weight
    model[7].requires_grad_(False)
    if sharding in ("whole", None):
        return model
    size = dist.get_world_size()
    if sharding == "hsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("copy", "dp")))
    if sharding in ("rows", "columns"):
        place = None if sharding == "rows" else lambda p: Shard(1) if p.dim() > 1 and p.shape[1] % size == 0 else None
        return fully_shard(model, mesh=init_device_mesh("cpu", (size,)), shard_placement_fn=place)
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model if sharding == "tp" else fully_shard(model, mesh=mesh["dp"])


def two_layers():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def whole_digest(run):
    """The step, and a hash of the whole state, however it is sharded. A collective."""
    hashed = hashlib.sha256()
    for path, leaf in leaves(run.state()):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.full_tensor() if isinstance(leaf, DTensor) else leaf
            leaf = (tuple(leaf.shape), leaf.detach().numpy().tobytes())
        hashed.update(repr((path, leaf)).encode())
    return run.sync.step, hashed.hexdigest()


def extras(seed):
    return lambda model: {"ema": Ema(model), "fussy": Fussy(seed=seed)}


class Rank:
    needs_a_group = True

    def __init__(self, node, pipe):
        self.node, self.pipe = node, pipe
        self.mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def model(self, sharding):
        if sharding not in ("fsdp", "ddp", 0, 1):
            return mlp(sharding)
        model = two_layers()
        if sharding == "fsdp":
            model.extend([nn.Linear(WIDTH, 1), nn.Linear(1, WIDTH)])  # of which one rank holds nothing
            model.insert(1, nn.BatchNorm1d(WIDTH))
            fully_shard(model[0], mesh=self.mesh)
            return fully_shard(model, mesh=self.mesh)
        if sharding == "ddp":
            return nn.parallel.DistributedDataParallel(model)

        def shard(_, module, mesh):
            for name, parameter in module.named_parameters(recurse=False):
                placement = Shard(sharding) if sharding < parameter.dim() else Replicate()
                setattr(module, name, nn.Parameter(distribute_tensor(parameter.data, mesh, [placement])))

        def replicate(_, inputs, mesh):
            return distribute_tensor(inputs[0], mesh, [Replicate()])

        return distribute_module(model, self.mesh, shard, replicate, lambda _, out, mesh: out.full_tensor())

    def build(self, seed, sharding):
        self.run = Run(
            self.node,
            seed,
            model=lambda: self.model(sharding),
            extra=extras(seed),
        )
        return self.node.ticket

    def digest(self):
        """The step, and a hash of all that this rank holds."""
        hashed = hashlib.sha256()
        for path, leaf in leaves(self.run.state()):
            if isinstance(leaf, torch.Tensor):
                leaf = (getattr(leaf, "placements", None), leaf.shape, local(leaf).numpy().tobytes())
            hashed.update(repr((path, leaf)).encode())
        return self.run.sync.step, hashed.hexdigest()

    def add_local_statistic(self):
        parameter = self.run.model[2].weight
        with self.run.sync.paused():
            self.run.optimizer.state[parameter]["flat"] = parameter.to_local().detach().flatten().clone()

    def whole_digest(self):
        return whole_digest(self.run)

    def gather_ticket(self):
        return self.run.sync.gather_ticket()

    def is_laid_out_like_its_parameters(self):
        return all(
            getattr(state["exp_avg"], "_spec", None) == getattr(parameter, "_spec", None)
            for parameter, state in self.run.optimizer.state.items()
        )

    def train(self, steps):
        self.run.train(steps)
        return self.digest()

    def train_until_told(self, whole=False):
        """Returns the digest after each step."""
        digest = self.whole_digest if whole else self.digest
        digests, told = [digest()], torch.zeros(1)
        while not told:
            self.run.train()
            digests.append(digest())
            told.fill_(self.pipe.poll())
            dist.all_reduce(told, dist.ReduceOp.MIN)
        self.pipe.recv()
        return dict(digests)

    def collectives(self):
        """How many have run so far, on any thread."""
        return self.mesh.get_group()._get_sequence_number_for_group()

    def load(self, tickets, refusing_rank=None, late_rank=None, **options):
        """Returns the bytes fetched, or the error."""
        self.run.extra["fussy"].refuses = dist.get_rank() == refusing_rank
        core = api.of(self.node)
        reserve, delays = core.reserve, [1] * (dist.get_rank() == late_rank)

        def late_once(*args):
            time.sleep(delays.pop() if delays else 0)
            return reserve(*args)

        with (
            mock.patch.object(core, "reserve", late_once),
            mock.patch.object(core, "prepare", wraps=core.prepare) as self._downloads,
        ):
            try:
                return self.run.sync.load(tickets, timeout=60, **options).report.total_bytes
            except (p2psync.SyncError, ValueError) as error:
                return error

    def fsdp1_with_an_idle_adapter(self, seed, ticket=None):
        """A donor returns its ticket, and a joiner a weight of the base, of the trained layer and of the idle one."""
        layers = [nn.Linear(4, 4, bias=False).requires_grad_(number == 1) for number in range(3)]
        for layer in layers:
            nn.init.constant_(layer.weight, seed)
        units = [FullyShardedDataParallel(layer, device_id=torch.device("cpu")) for layer in layers]
        model = FullyShardedDataParallel(nn.Sequential(*units), device_id=torch.device("cpu"))
        optimizer = torch.optim.SGD([*units[1].parameters(), *units[2].parameters()])
        sync = p2psync.TrainingSync(self.node, model=model, optimizer=optimizer, trainable_only=True)
        if ticket is None:
            return sync.gather_ticket()
        sync.load(ticket, timeout=60)
        return [parameter[0].item() for parameter in model.parameters()]

    def load_in_turns(self, ticket, turns):
        """Only these ranks call it, each after the one before has finished, while the others wait in a collective."""
        result = None
        for turn in turns:
            if dist.get_rank() == turn:
                with mock.patch("p2psync._training.ddp.MEETING_S", 0.1):
                    result = self.load(ticket)
            dist.barrier()
        return result

    def load_after(self, delays, ticket):
        time.sleep(delays[dist.get_rank()])
        return self.load(ticket)

    def load_from_counterpart(self, tickets):
        return self.load(tickets[dist.get_rank()])

    def load_reaching_only_the_counterpart(self, tickets, dead):
        return self.load([ticket if rank == dist.get_rank() else dead for rank, ticket in enumerate(tickets)])

    def downloads(self):
        """How many the last load began."""
        return self._downloads.call_count
