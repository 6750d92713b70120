"""A donor and a joiner in any framework, and the check that the joiner goes on exactly as the donor does."""

import hashlib
import logging
import tempfile

import torch
import torch.distributed as dist
from torch import nn

import p2psync

SAMPLES, BATCH = 28, 4


def data():
    return torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Dropout(0.3), nn.Linear(33, 8), nn.Linear(8, 8))
    model[4].requires_grad_(False)
    return model


class Peer(logging.Handler):
    """One rank. A subclass has `train(seed, join, **options)`, which calls `begun` and then `stepped` at each step."""

    needs_a_group = False

    def __init__(self, node, pipe):
        super().__init__()
        self.node, self.pipe, self.folder = node, pipe, tempfile.TemporaryDirectory()
        self.warnings = []
        logging.getLogger("p2psync").addHandler(self)

    def emit(self, record):
        self.warnings.append(record.getMessage())

    def donate(self, holds, **options):
        """Waits at each of the steps in `holds`. Otherwise it trains on until it is told a step at which to stop."""
        self.holds, self.last, self.more = holds, None, None
        return self._run(0, None, options)

    def join(self, ticket, more, **options):
        self.holds, self.last, self.more = (), None, more
        try:
            return self._run(1, ticket, options)
        except (p2psync.SyncError, TypeError) as error:
            return error

    def _run(self, seed, ticket, options):
        self.digests, self.warnings = {}, []
        self.train(seed, ticket, **options)
        return self.digests, self.warnings

    def begun(self, run):
        if self.more is None:
            self.pipe.send(run.gather_ticket())

    def at(self, step):
        """Call it where the state is served."""
        if step in self.holds:
            self.holds = [later for later in self.holds if later > step]
            self.pipe.send(step)
            self.pipe.recv()

    def stepped(self, step, model, optimizer):
        """Returns whether to stop."""
        hashed = hashlib.sha256(repr([group["lr"] for group in optimizer.param_groups]).encode())
        for tensor in model.parameters():
            tensor = getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))
            hashed.update(tensor.detach().float().cpu().numpy().tobytes())
        self.digests[step] = hashed.hexdigest()
        if self.more is not None:
            return len(self.digests) == self.more
        if self.last is None and not self.holds:
            told = torch.tensor(int(self.pipe.poll()))
            if dist.is_initialized():
                dist.all_reduce(told, dist.ReduceOp.MIN)
            self.last = self.pipe.recv() if told else None
        return self.last is not None and step >= self.last


def join_at(donors, joiners, holds=(), more=9, joiner=(), **options):
    """Join at each of the steps in `holds`, or once while the donor runs. Returns the donor's run, and the joiners'."""
    donors.start("donate", list(holds), **options)
    ticket, joined = donors.receive()[0], []
    for step in holds or [None]:
        assert step is None or donors.receive()[0] == step
        joined.append(joiners.join(ticket, more, **options | dict(joiner)))
        if step is not None:
            donors.send(None)
    steps = [step for ranks in joined for run in ranks if isinstance(run, tuple) for step in run[0]]
    return donors.tell(max(steps, default=0)), joined


def assert_joins(donors, joiners, holds=(), more=9, **options):
    theirs, joined = join_at(donors, joiners, holds, more, **options)
    for step, ranks in zip(holds or [None], joined, strict=True):
        for (expected, _), run in zip(theirs, ranks, strict=True):
            assert isinstance(run, tuple), run
            digests, warnings = run
            assert len(digests) == more and (step is None or min(digests) == step + 1)
            assert {at: digest == expected[at] for at, digest in digests.items()} == dict.fromkeys(digests, True)
            assert warnings == []
