"""A trainer fine-tunes a language model while two workers keep generating on its newest bf16 weights.

    python examples/follow_weights.py                                  # all three, on this machine
    python examples/follow_weights.py trainer [--relay RELAY_TICKET]   # prints a ticket
    python examples/follow_weights.py worker TICKET [--relay RELAY_TICKET]

A worker only needs to dial out, so it may be behind NAT. With a relay the trainer may be too, and the workers can pass
updates on to each other. It needs `transformers`, and downloads distilgpt2 from Hugging Face.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import p2psync

MODEL = "distilbert/distilgpt2"
WORKERS = 2
PROMPT = "It is a truth universally"
TEXT = PROMPT + " acknowledged, that a single man in possession of a good fortune, must be in want of a wife."


def train(node: p2psync.Node, steps: int, announce: Callable[[str], object]) -> None:
    announce(node.ticket)  # the workers may start at once, since they wait for the first version
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    served = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-6)
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    node.publish(served.state_dict(), step=0)
    while sum(worker.step is not None for worker in node.receivers()) < WORKERS:
        time.sleep(0.1)
    for step in range(1, steps + 1):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        served.load_state_dict(model.state_dict())
        node.publish(served.state_dict(), step=step)
        held = [worker.step for worker in node.receivers()]
        print(f"trainer: step {step}, loss {loss.item():.3f}; the workers hold steps {held}", flush=True)
    node.drain()


def work(ticket: str, steps: int, **options: str | None) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt, step = tokenizer(PROMPT, return_tensors="pt"), -1
    with p2psync.Node(**options) as node, node.subscribe(ticket, into=model, wait=True, rollback=False) as updates:
        updates.wait()
        while step < steps:
            began = time.perf_counter()
            got = updates.apply()  # the only pause: the download ran while the model was generating
            pause = time.perf_counter() - began
            output = model.generate(**prompt, max_new_tokens=4, do_sample=False, pad_token_id=tokenizer.eos_token_id)
            if got is not None:
                step, report = got.step, got.report
                cost = (
                    f"{report.wire_bytes / 1e6:.2f} of {report.total_bytes / 1e6:.0f} MB, paused {1e3 * pause:.0f} ms"
                )
                print(f"worker: step {step} ({cost}): {tokenizer.decode(output[0])!r}", flush=True)


def run_all(steps: int) -> None:
    workers = []

    def start_workers(ticket: str) -> None:
        for _ in range(WORKERS):
            process = multiprocessing.get_context("spawn").Process
            workers.append(process(target=work, args=(ticket, steps), kwargs={"listen": "127.0.0.1:0"}, daemon=True))
            workers[-1].start()

    with p2psync.Node(listen="127.0.0.1:0") as node:
        train(node, steps, start_workers)
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", nargs="?", choices=["trainer", "worker"])
    parser.add_argument("ticket", nargs="?")
    parser.add_argument("--relay", metavar="RELAY_TICKET")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    if args.role == "trainer":
        with p2psync.Node(relay=args.relay) as node:
            train(node, args.steps, lambda ticket: print(ticket, flush=True))
    elif args.role == "worker":
        work(args.ticket or parser.error("a worker needs the trainer's ticket"), args.steps, relay=args.relay)
    else:
        run_all(args.steps)


if __name__ == "__main__":
    main()
