"""What resharding moves, and what an attached Trainer's step costs."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

import p2psync
from bench.results import MB, Result, Settings
from bench.training import STEPS_PER_RUN, _transformer

LAYERS = 2


def _rank(pipe: Connection, rank: int, size: int, store: str, dim: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(int.from_bytes(os.urandom(4)))  # so that no joiner holds any of the state already
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    mesh, model = init_device_mesh("cpu", (size,)), _transformer(LAYERS)
    for module in model.modules():
        for name, whole in module.named_parameters(recurse=False):
            shard = distribute_tensor(torch.randn_like(whole), mesh, [Shard(min(dim, whole.dim() - 1))])
            setattr(module, name, torch.nn.Parameter(shard))
    optimizer = torch.optim.AdamW(model.parameters())
    with p2psync.Node(listen="127.0.0.1:0", compression="off", reseed=False) as node:
        sync = p2psync.TrainingSync(node, model=model, optimizer=optimizer)
        if (ticket := pipe.recv()) is None:
            for parameter in model.parameters():
                parameter.grad = torch.zeros_like(parameter)
                parameter.grad.to_local().normal_()
            with sync.updating():
                optimizer.step()
            pipe.send(sync.gather_ticket())
        else:
            pipe.send(sync.load(ticket).report.wire_bytes)
        pipe.recv()


@contextlib.contextmanager
def _ranks(size: int, dim: int, ticket: str | None) -> Iterator[list]:
    """Each rank's ticket if they serve, or its bytes on the wire if they join."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "p2psync._training", "torch._dynamo", "torch.distributed.tensor"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank, args=(theirs, rank, size, f"{folder}/store", dim), daemon=True)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            theirs.close()
            ours.send(ticket)
            pipes.append(ours)
        yield [pipe.recv() for pipe in pipes]


def resharding(settings: Settings) -> Iterator[Result]:
    state = 3 * sum(parameter.nbytes for parameter in _transformer(LAYERS).parameters())
    with _ranks(3, 0, None) as tickets:
        for dim, label, limit in ((0, "3 to 2 ranks, rows", 1.1), (1, "rows to columns", None)):
            with _ranks(2, dim, tickets[0]) as moved:
                yield Result(label, sum(moved) / MB, "the state", state / MB, "MB", at_most=limit)


def attached_trainer(settings: Settings) -> Iterator[Result]:
    """Two steps differ by more than 1%, so each is timed with and without the time in p2psync's callback."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    steps, spent, ends = 2 + settings.runs * STEPS_PER_RUN, [0.0], []
    model = GPT2LMHeadModel(GPT2Config(n_layer=4, vocab_size=1024, bos_token_id=0, eos_token_id=0))
    samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1024, (steps, 64))]

    def timed(hook, *, last=False):
        def call(*args, **options):
            began = time.perf_counter()
            hook(*args, **options)
            spent[0] += (now := time.perf_counter()) - began
            if last:
                ends.append((now, spent[0]))

        return call

    with tempfile.TemporaryDirectory() as folder, p2psync.Node(listen="127.0.0.1:0") as node:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
        args = TrainingArguments(folder, use_cpu=True, max_steps=steps, per_device_train_batch_size=1, **quiet)
        trainer = Trainer(model, args, train_dataset=samples)
        callback = p2psync.transformers.attach(trainer, node)
        for name in [name for name in dir(callback) if name.startswith("on_")]:
            setattr(callback, name, timed(getattr(callback, name), last=name == "on_step_end"))
        with contextlib.redirect_stdout(None):
            trainer.train()
    pairs = list(itertools.pairwise(ends[1:]))
    whole = statistics.mean(later[0] - earlier[0] for earlier, later in pairs)
    ours = statistics.mean(later[1] - earlier[1] for earlier, later in pairs)
    yield Result("step, Trainer", 1e6 * whole, "without attach", 1e6 * (whole - ours), "us", at_most=1.01)
