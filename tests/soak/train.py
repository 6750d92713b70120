"""A tiny job that knows nothing of p2psync. Every rank writes a share of each checkpoint, and all read all of it.

Its sums are exact, so its bits depend neither on the order of the ranks nor on their number. It ends at the first
checkpoint after a file named `stop` has appeared on any machine.
"""

import os
import shutil
import time
from pathlib import Path

import torch
import torch.distributed as dist

PARTS, STEPS_PER_SAVE, STEP_S, PRIME = 6, 10, 0.1, 1_000_003
OUTPUT = Path("output")


def first_weights():
    return torch.arange(PARTS * 1000, dtype=torch.float64)


def gradient(weights, step, parts):
    return sum((weights.roll(part + 1) * (step + part + 2)) % PRIME for part in parts)


def undisturbed(steps):
    weights = first_weights()
    for step in range(steps):
        weights = gradient(weights, step, range(PARTS)) % PRIME
    return weights


def report(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\n")


def main():
    dist.init_process_group()
    rank, size = dist.get_rank(), dist.get_world_size()
    own, weights = range(rank, PARTS, size), first_weights()
    if step := max((int(path.name.split("-")[1]) for path in OUTPUT.glob("checkpoint-*")), default=0):
        weights = torch.cat([torch.load(OUTPUT / f"checkpoint-{step}/part-{part}.pt") for part in range(PARTS)])
    report("resumed", step, "as", rank, "of", size)
    while True:
        for _ in range(STEPS_PER_SAVE):
            time.sleep(STEP_S)
            dist.all_reduce(total := gradient(weights, step, own))
            weights, step = total % PRIME, step + 1
        (folder := OUTPUT / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
        for part in own:
            torch.save(weights.chunk(PARTS)[part].clone(), folder / f"part-{part}.pt")
        dist.barrier()
        report("saved", step)
        if rank == 0:
            shutil.rmtree(OUTPUT / f"checkpoint-{step - 2 * STEPS_PER_SAVE}", ignore_errors=True)
        dist.all_reduce(stops := torch.tensor(int(os.path.exists("stop"))))
        if stops:
            break
    if rank == 0:
        torch.save({"step": step, "weights": weights}, OUTPUT / "final.pt")


if __name__ == "__main__":
    main()
