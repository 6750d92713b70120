"""A second process joins a distilgpt2 fine-tune that never stops for it, and ends bit-identical.

    python examples/join_finetune.py

It needs `transformers`, and downloads the model from Hugging Face. All else stays on this machine.
"""

from __future__ import annotations

import hashlib
import multiprocessing
from multiprocessing.connection import Connection

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import p2psync

MODEL = "distilbert/distilgpt2"
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in "
    "want of a wife. However little known the feelings or views of such a man may be on his first entering a "
    "neighbourhood, this truth is so well fixed in the minds of the surrounding families, that he is "
    "considered as the rightful property of some one or other of their daughters."
)
BATCH_TOKENS = 16


class Batches:
    """A data loader that can say where it is."""

    def __init__(self) -> None:
        self.tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
        self.position = 0

    def next(self) -> torch.Tensor:
        self.position += BATCH_TOKENS
        return self.tokens.roll(-self.position, 1)[:, :BATCH_TOKENS]

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


class Trainer:
    def __init__(self, who: str, node: p2psync.Node, model: torch.nn.Module) -> None:
        self.who = who
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
        self.scheduler = get_linear_schedule_with_warmup(self.optimizer, 20, 1000)
        self.batches = Batches()
        self.sync = p2psync.TrainingSync(
            node,
            model=model,
            optimizer=self.optimizer,
            scheduler=self.scheduler,
            extra={"batches": self.batches},
            rng=True,  # so that dropout drops the same units
        )

    def step(self) -> None:
        batch = self.batches.next()
        loss = self.model(batch, labels=batch).loss
        loss.backward()
        with self.sync.updating():
            self.optimizer.step()
            self.scheduler.step()
        self.optimizer.zero_grad()
        print(f"{self.who}: step {self.sync.step}, loss {loss.item():.6f}", flush=True)

    def digest(self) -> str:
        hashed = hashlib.sha256()
        for parameter in self.model.parameters():
            hashed.update(parameter.detach().numpy())
        print(f"{self.who}: weights at step {self.sync.step}: sha256 {hashed.hexdigest()}", flush=True)
        return hashed.hexdigest()


def join(pipe: Connection) -> None:
    with p2psync.Node(listen=None) as node:
        trainer = Trainer("joiner", node, AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)))
        pipe.send("ready")
        got = trainer.sync.load(pipe.recv(), progress=True)
        print(f"joiner: joined at step {got.step}, {got.report.wire_bytes / 1e6:.0f} MB travelled", flush=True)
        pipe.send("joined")
        last_step = pipe.recv()
        while trainer.sync.step < last_step:
            trainer.step()
        pipe.send(trainer.digest())


def main() -> None:
    pipe, theirs = multiprocessing.Pipe()
    joiner = multiprocessing.get_context("spawn").Process(target=join, args=(theirs,), daemon=True)
    joiner.start()
    theirs.close()
    with p2psync.Node(listen="127.0.0.1:0") as node:
        trainer = Trainer("donor", node, AutoModelForCausalLM.from_pretrained(MODEL))
        trainer.step()
        trainer.step()
        pipe.recv()
        pipe.send(node.ticket)
        while not pipe.poll():
            trainer.step()
        pipe.recv()
        trainer.step()
        pipe.send(trainer.sync.step)
        if trainer.digest() != pipe.recv():
            raise SystemExit("The weights differ.")
    joiner.join()


if __name__ == "__main__":
    main()
