"""Shard a model over the GPUs inside each machine with FSDP2, and keep a replica of it on every machine.

    cloud$ p2psync run --nnodes 2 --nproc-per-node 4 --listen :7000 --announce HOST:7000 examples/hybrid_sharding.py
    home$  p2psync run --join TICKET --nproc-per-node 4 examples/hybrid_sharding.py

Weights are gathered and gradients scattered within a machine, over NCCL. Only the sum of the gradients crosses the
internet, once a step. Every machine needs the same number of ranks. Without GPUs it runs on the CPU, over gloo.
Nothing here is p2psync's own: it also runs under torchrun.
"""

import argparse
import hashlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--accumulate", type=int, default=4, help="batches in each step")
parser.add_argument("--width", type=int, default=256)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank, per_machine = dist.get_rank(), int(os.environ["LOCAL_WORLD_SIZE"])

dist.all_gather_object(counts := [None] * dist.get_world_size(), per_machine)
if len(set(counts)) > 1:
    raise SystemExit("Give every machine the same --nproc-per-node.")

# Ranks are numbered machine by machine, so each row of this mesh is one machine.
mesh = init_device_mesh(device, (len(counts) // per_machine, per_machine), mesh_dim_names=("replicate", "shard"))
across, within = (dist.get_backend(mesh.get_group(name)) for name in mesh.mesh_dim_names)
print(f"rank {rank}: {within} within this machine, {across} across machines\n", end="", flush=True)

torch.manual_seed(0)  # every machine starts with the same weights
blocks = [nn.Sequential(nn.Linear(args.width, args.width), nn.GELU()) for _ in range(3)]
model = nn.Sequential(*blocks, nn.Linear(args.width, args.width)).to(device)
for module in (*blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
held_out = torch.randn(64, args.width).to(device)
torch.manual_seed(1 + rank)  # and every rank has its own data


def loss_on(batch: torch.Tensor) -> torch.Tensor:
    return (model(batch) - batch.abs()).square().mean()


@torch.no_grad()
def report(when: str) -> None:
    loss = loss_on(held_out)
    model.reshard()
    weights = torch.cat([parameter.full_tensor().flatten() for parameter in model.parameters()])
    digest = hashlib.sha256(weights.cpu().numpy()).hexdigest()[:12]
    print(f"rank {rank}: loss {loss:.4f}, weights {digest} {when}\n", end="", flush=True)


report("at the start")
for _ in range(args.steps):
    for number in range(1, args.accumulate + 1):
        model.set_requires_all_reduce(number == args.accumulate)  # the other batches stay within the machine
        (loss_on(torch.randn(32, args.width, device=device)) / args.accumulate).backward()
    optimizer.step()
    optimizer.zero_grad()
report(f"after {args.steps} steps")

dist.destroy_process_group()
