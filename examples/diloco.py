"""Fine-tune distilgpt2 on several machines that talk only once a round, with DiLoCo (arXiv 2311.08105).

    home$  p2psync run --nnodes 2 --relay relay.ticket examples/diloco.py
    cloud$ p2psync run --join TICKET examples/diloco.py

Each rank trains alone for some steps. The ranks then average how far their weights have moved, and all take the same
step in that direction. Nothing here is p2psync's own: it also runs under torchrun.

It needs `transformers`, and downloads the model from Hugging Face.
"""

import argparse
import hashlib
import os
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--steps", type=int, default=50, help="in each round")
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--tokens", type=int, default=64, help="in each row of a batch")
args = parser.parse_args()

dist.init_process_group()
rank = dist.get_rank()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
torch.manual_seed(rank)

# The text is Python's language reference. Its first rows are kept for measuring, and each rank has its own of the rest.
text = " ".join(" ".join(topics.values()).split())
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model).backend_tokenizer.encode(text).ids)
rows = tokens.unfold(0, args.tokens, args.tokens).to(device)
held_out, own_rows = rows[: args.batch], rows[args.batch + rank :: dist.get_world_size()]

model = AutoModelForCausalLM.from_pretrained(args.model).to(device)  # every machine loads the same weights
inner = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
shared = parameters_to_vector(model.parameters()).detach().cpu()
outer = torch.optim.SGD([shared], lr=0.7, momentum=0.9, nesterov=True)


@torch.no_grad()
def report(news: str) -> None:
    loss = model.eval()(held_out, labels=held_out).loss
    print(f"rank {rank}: loss {loss:.3f}, weights {hashlib.sha256(shared.numpy()).hexdigest()[:12]} {news}", flush=True)


report("at the start")
for number in range(1, args.rounds + 1):
    model.train()
    for _ in range(args.steps):
        batch = own_rows[torch.randint(len(own_rows), [args.batch])]
        model(batch, labels=batch).loss.backward()
        inner.step()
        inner.zero_grad()

    with torch.no_grad():
        moved = (shared - parameters_to_vector(model.parameters()).cpu()).bfloat16()  # half the bytes
        began = time.monotonic()
        dist.all_reduce(moved)
        seconds = time.monotonic() - began
        shared.grad = moved.float().div_(dist.get_world_size())
        outer.step()
        sizes = [parameter.numel() for parameter in model.parameters()]
        for parameter, values in zip(model.parameters(), shared.split(sizes), strict=True):
            parameter.copy_(values.view_as(parameter))
    report(f"after round {number}, whose {moved.nbytes / 1e6:.0f} MB took {seconds:.1f} s")

dist.destroy_process_group()
