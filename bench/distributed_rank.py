"""A rank of the rows in `bench.distributed`. It has a group of gloo's beside the default group, which is p2psync's."""

from __future__ import annotations

import datetime
import json
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist

TOKENS = 32
SMALL_CALLS, LOOP_CALLS = 9, 30
IN_FLIGHT, BUCKETS = 100, 20


def gloo_group() -> Any:
    store = dist.PrefixStore("gloo", dist.distributed_c10d._get_default_store())
    backend = dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size(), datetime.timedelta(minutes=30))
    group = dist.ProcessGroup(store, dist.get_rank(), dist.get_world_size())
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def timed(work: Callable[[], object]) -> float:
    """From an instant that all the ranks agree on until the last is done. They are on one host, with one clock."""
    start = torch.tensor([time.monotonic() + 0.3], dtype=torch.float64)
    dist.all_reduce(start, dist.ReduceOp.MAX)
    time.sleep(max(0.0, start.item() - time.monotonic()))
    work()
    dist.all_reduce(end := torch.tensor([time.monotonic()], dtype=torch.float64), dist.ReduceOp.MAX)
    return (end - start).item()


def all_reduce_rate(group: Any, size: int) -> float:
    noise = torch.randn(size // 4, generator=torch.Generator().manual_seed(0))
    tensor = noise.clone()
    seconds = timed(lambda: group.allreduce([tensor]).wait())
    if not torch.equal(tensor, noise.mul_(dist.get_world_size())):
        raise AssertionError("the all-reduce did not give the sum")
    return size / seconds


def all_reduce(size: str, gloo_size: str, runs: str) -> dict[str, float]:
    """Bytes of one rank's tensor a second: each one's median after a warm-up, and our warm-up."""
    pairs = (dist.group.WORLD, int(size)), (gloo_group(), int(gloo_size))
    first = all_reduce_rate(*pairs[0])
    all_reduce_rate(pairs[1][0], pairs[1][1] // 4)
    rest = [[all_reduce_rate(*pair) for pair in pairs] for _ in range(int(runs))]
    ours, gloo = (statistics.median(rates) for rates in zip(*rest, strict=True))
    return {"ours": ours, "first": first, "gloo": gloo}


def bytes_so_far() -> int:
    dist.barrier()
    row = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wan:" in line)
    words = row.partition(":")[2].split()
    return int(words[0]) + int(words[8])


def link_bytes(size: str) -> int:
    """What this machine sends and receives for an all-reduce, a broadcast and an all-gather, each of this size."""
    tensor, before = torch.randn(int(size) // 4), bytes_so_far()
    dist.all_reduce(tensor)
    dist.broadcast(tensor.add_(dist.get_rank()), 0)
    dist.all_gather_into_tensor(torch.empty_like(tensor), tensor.chunk(dist.get_world_size())[0])
    return bytes_so_far() - before


def lora_start(folder: str) -> tuple[int, int]:
    """The bytes on this machine's link from the job's start until DDP is ready, and those of the base."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(dist.get_rank())
    base = AutoModelForCausalLM.from_pretrained(folder)
    size = sum(parameter.nbytes for parameter in base.parameters())
    model = get_peft_model(base, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    torch.nn.parallel.DistributedDataParallel(model)
    moved, sums = bytes_so_far(), [None] * dist.get_world_size()
    dist.all_gather_object(sums, [parameter.view(torch.int32).sum().item() for parameter in model.parameters()])
    if sums[0] != sums[1]:
        raise AssertionError("the ranks begin with different weights")
    return moved, size


def latency() -> dict[str, list[float]]:
    """The median seconds for ours and for gloo's, each after a pause in which TCP forgets its window."""
    groups, times = (dist.group.WORLD, gloo_group()), {}
    for size in (4, 63_000):
        tensor = torch.randn(size // 4)
        times[f"all-reduce of {size:,} B"] = [
            statistics.median(timed(lambda: group.allreduce([tensor]).wait()) for _ in range(calls))  # noqa: B023
            for group, calls in zip(groups, (SMALL_CALLS, 3), strict=True)
        ]
    return times


def overlap() -> dict[str, float]:
    """The median seconds for many small collectives, which would take half a round trip each if they went in turn."""
    flat = torch.zeros(IN_FLIGHT, 4)
    layers = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(BUCKETS)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=layers[0].weight.nbytes / 2**20)

    def step() -> None:
        model(torch.ones(16)).sum().backward()

    for _ in range(3):  # DDP settles its buckets in the second
        step()
    if len(model._get_ddp_logging_data()["rebuilt_bucket_sizes"].split(",")) != BUCKETS:
        raise AssertionError("DDP has not made a bucket of each layer")
    works = {
        f"{IN_FLIGHT} all-reduces in one buffer": lambda: [dist.all_reduce(r, async_op=True) for r in flat][-1].wait(),
        f"a DDP step with {BUCKETS} buckets": step,
    }
    return {what: statistics.median(timed(work) for _ in range(SMALL_CALLS)) for what, work in works.items()}


def buckets() -> dict[str, list[float]]:
    """The median seconds for ours and for gloo's, in calls that follow each other as a training loop's do."""

    def all_reduce(group: Any) -> Callable[[], object]:
        tensor = torch.randn(1_000_000)
        return lambda: group.allreduce([tensor.div_(2)]).wait()

    def ddp_step(group: Any) -> Callable[[], object]:
        layers = torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in range(6)))
        model = torch.nn.parallel.DistributedDataParallel(layers, process_group=group)
        return lambda: model(torch.randn(32, 500)).square().mean().backward()

    def from_the_third(work: Callable[[], object]) -> float:
        return statistics.median(timeit.repeat(work, number=1, repeat=LOOP_CALLS)[2:])

    groups = dist.group.WORLD, gloo_group()
    works = {"all-reduce of 4 MB": all_reduce, "a DDP step with 6 MB": ddp_step}
    return {what: [from_the_third(make(group)) for group in groups] for what, make in works.items()}


def loop(size: str, runs: str) -> float:
    """The mean seconds of an all-reduce from the third on, so that whatever the codec's switch tries counts."""
    tensor = torch.randn(int(size) // 4, generator=torch.Generator().manual_seed(dist.get_rank()))
    times = timeit.repeat(lambda: dist.all_reduce(tensor, dist.ReduceOp.AVG), number=1, repeat=2 + 10 * int(runs))
    return statistics.mean(times[2:])


def fine_tune(folder: str, steps: str) -> dict[str, tuple[float, list[float]]]:
    """The last block alone, since gloo would take ten minutes for each step of the whole model."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(folder)(
        " ".join(topics["types"].split())[:4000], return_tensors="pt"
    ).input_ids
    batches = tokens.split(TOKENS, dim=1)[dist.get_rank() :: dist.get_world_size()]

    def train(group: Any) -> tuple[float, list[float]]:
        torch.manual_seed(dist.get_rank())
        model = AutoModelForCausalLM.from_pretrained(folder).train().requires_grad_(False)
        optimizer = torch.optim.AdamW(model.transformer.h[-1].requires_grad_().parameters(), lr=5e-5)
        parallel = torch.nn.parallel.DistributedDataParallel(
            model, process_group=group, init_sync=False, broadcast_buffers=False
        )
        losses = []

        def take_steps() -> None:
            for batch in batches[: int(steps)]:
                (loss := parallel(batch, labels=batch).loss).backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())

        seconds = timed(take_steps)
        return seconds, [*losses, model.eval()(batches[0], labels=batches[0]).loss.item()]

    return {"ours": train(dist.group.WORLD), "gloo": train(gloo_group())}


if __name__ == "__main__":
    dist.init_process_group()
    known = all_reduce, link_bytes, lora_start, latency, overlap, buckets, loop, fine_tune
    tasks = {task.__name__: task for task in known}
    print(json.dumps(tasks[sys.argv[1]](*sys.argv[2:])))
    dist.barrier()
