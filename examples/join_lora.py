"""Joining a LoRA run moves only the adapters and their optimizer state, and still verifies the base.

    python examples/join_lora.py

It needs `transformers` and `peft`, and downloads distilgpt2 from Hugging Face. Both peers run in this process.
"""

from __future__ import annotations

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import p2psync

MODEL = "distilbert/distilgpt2"
TEXT = "It is a truth universally acknowledged, that a single man in possession of a good fortune"


class Trainer:
    def __init__(self, node: p2psync.Node) -> None:
        adapters = LoraConfig(r=8, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), adapters).eval()  # no dropout
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        # With trainable_only=True the base would be neither copied nor verified.
        self.sync = p2psync.TrainingSync(node, model=self.model, optimizer=self.optimizer)

    def step(self, batch: torch.Tensor) -> float:
        loss = self.model(batch, labels=batch).loss
        loss.backward()
        with self.sync.updating():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def main() -> None:
    batch = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    with p2psync.Node(listen="127.0.0.1:0") as donor_node, p2psync.Node(listen=None) as joiner_node:
        donor, joiner = Trainer(donor_node), Trainer(joiner_node)
        for _ in range(3):
            donor.step(batch)

        got = joiner.sync.load(donor_node.ticket)
        total, reused, moved = (
            n / 1e6 for n in (got.report.total_bytes, got.report.reused_bytes, got.report.wire_bytes)
        )
        print(f"Joined at step {got.step}. Of {total:.1f} MB, {reused:.1f} MB were here and {moved:.1f} MB travelled.")

        for _ in range(2):
            theirs, ours = donor.step(batch), joiner.step(batch)
            print(f"Step {joiner.sync.step}: loss {theirs!r} at the donor, {ours!r} at the joiner")
        if not all(map(torch.equal, donor.model.parameters(), joiner.model.parameters())):
            raise SystemExit("The weights differ.")


if __name__ == "__main__":
    main()
