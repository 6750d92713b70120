"""Another machine evaluates a LoRA run that is sharded over four ranks, while those train on.

    python examples/evaluate_sharded_lora.py

It needs `transformers` and `peft`, and downloads distilgpt2 from Hugging Face. The ranks are child processes on the
CPU, and this process stands in for the other machine.
"""

from __future__ import annotations

import multiprocessing
import os
import tempfile
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Event

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import p2psync

MODEL = "distilbert/distilgpt2"
TEXT = "It is a truth universally acknowledged, that a single man in possession of a good fortune"
RANKS = 4


def train(rank: int, store: str, model: torch.nn.Module, batch: torch.Tensor, out: SimpleQueue, stop: Event) -> None:
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    with p2psync.Node(listen="127.0.0.1:0") as node:
        sync = p2psync.TrainingSync(node, model=model, optimizer=optimizer)
        ticket, losses, stopping = sync.gather_ticket(), {}, torch.zeros(1)
        while not stopping:
            stopping.fill_(stop.is_set())
            dist.all_reduce(stopping, dist.ReduceOp.MIN)
            loss = model(batch, labels=batch).loss
            losses[sync.step] = loss.item()
            loss.backward()
            with sync.updating():
                optimizer.step()
            optimizer.zero_grad()
            if rank == 0 and sync.step == 1:
                out.put(ticket)
    if rank == 0:
        out.put(losses)
    dist.destroy_process_group()


def main() -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TOKENIZERS_PARALLELISM": "false"}
    torch.set_num_threads(1)
    batch = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    adapters = LoraConfig(r=8, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters).eval()  # no dropout

    context = multiprocessing.get_context("fork")
    out, stop = context.SimpleQueue(), context.Event()
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(RANKS):
            context.Process(target=train, args=(rank, f"{folder}/store", model, batch, out, stop), daemon=True).start()
        ticket, evaluated = out.get(), {}

        with p2psync.Node(listen=None) as node, torch.no_grad():
            for _ in range(2):
                got = node.fetch(ticket, into={"model": model}, include="model")  # whole tensors, all of one step
                evaluated[got.step] = model(batch, labels=batch).loss.item()
                reused, moved = got.report.reused_bytes / 1e6, got.report.wire_bytes / 1e6
                print(f"Fetched step {got.step}: {reused:.1f} MB were here and {moved:.1f} MB travelled.")

        stop.set()
        losses = out.get()
        for child in multiprocessing.active_children():
            child.join()
    for step, loss in evaluated.items():
        print(f"Step {step}: loss {losses[step]:.5f} on the ranks, {loss:.5f} here")


if __name__ == "__main__":
    main()
