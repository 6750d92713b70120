"""A second process joins a GPT-2 training run, is killed half-way, resumes, and ends bit-identical.

    python examples/demo.py [MODEL]

It needs `transformers`, and downloads the model from Hugging Face. All else stays on this machine.
"""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import tempfile
from collections.abc import Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import p2psync

STEPS = 3
TEXT = (
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in "
    "want of a wife. However little known the feelings or views of such a man may be on his first entering a "
    "neighbourhood, this truth is so well fixed in the minds of the surrounding families, that he is "
    "considered as the rightful property of some one or other of their daughters."
)
# Unthrottled, the whole transfer takes a second or two, and there is no bar to watch.
UPLOAD_LIMIT = 200_000_000


def train(name: str) -> dict[str, Any]:
    model = AutoModelForCausalLM.from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    for step in range(1, STEPS + 1):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        say(f"donor: step {step}, loss {loss.item():.3f}")
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def join(config: Any, ticket: str, cache_dir: str, expected: str) -> None:
    """The joiner's whole life. It knows the model's shape, and none of its weights."""
    with p2psync.Node(listen=None, cache_dir=cache_dir) as node:
        got = node.fetch(ticket, progress=True)
    report = got.report
    say(
        f"joiner: step {got.step}, {report.total_bytes / 1e6:.0f} MB: {report.reused_bytes / 1e6:.0f} MB "
        f"were already here, {report.wire_bytes / 1e6:.0f} MB travelled"
    )

    model = AutoModelForCausalLM.from_config(config)
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(got.state["model"])
    optimizer.load_state_dict(got.state["optimizer"])
    loaded = fingerprint({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    say(f"joiner: sha256 {loaded}")
    raise SystemExit(loaded != expected)


def fingerprint(value: Any) -> str:
    """A hash of every key, value and bit, made without p2psync."""
    if isinstance(value, torch.Tensor):
        data = value.reshape(-1).view(torch.uint8).numpy().data
        value = value.dtype, value.shape, hashlib.sha256(data).hexdigest()
    elif isinstance(value, Mapping):
        value = [(key, fingerprint(item)) for key, item in value.items()]
    return hashlib.sha256(repr(value).encode()).hexdigest()


def wait_until_written(process: BaseProcess, size: float) -> None:
    """Watch a joiner fill its cache, by Linux's count of the bytes that a process has written."""
    while process.is_alive():
        counters = dict(line.split(": ") for line in Path(f"/proc/{process.pid}/io").read_text().splitlines())
        if int(counters["wchar"]) >= size:
            return
        process.join(0.01)
    raise SystemExit("The joiner ended before it was half-way.")


def say(text: str) -> None:
    print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="openai-community/gpt2", help="default: %(default)s")
    name = parser.parse_args().model

    state = train(name)
    expected = fingerprint(state)
    moments = [moment for entry in state["optimizer"]["state"].values() for moment in entry.values()]
    size = sum({tensor.data_ptr(): tensor.nbytes for tensor in [*state["model"].values(), *moments]}.values())

    with (
        p2psync.Node(listen="127.0.0.1:0", upload_limit=UPLOAD_LIMIT) as donor,
        tempfile.TemporaryDirectory(prefix="p2psync-demo-") as cache_dir,
    ):
        donor.publish(state, step=STEPS)
        say(f"donor: serving {size / 1e6:.0f} MB with AdamW state, at {UPLOAD_LIMIT / 1e6:.0f} MB/s")
        args = AutoConfig.from_pretrained(name), donor.ticket, cache_dir, expected
        spawn = multiprocessing.get_context("spawn")
        first, second = (spawn.Process(target=join, args=args, daemon=True) for _ in range(2))

        first.start()
        wait_until_written(first, size / 2)
        first.kill()
        first.join()
        say("\njoiner: killed by SIGKILL half-way; starting it again")
        second.start()
        second.join()

    say(f"donor:  sha256 {expected}")
    if second.exitcode:
        raise SystemExit("FAILED: the joiner did not end with the donor's state.")
    say("The joiner's model and optimizer are bit-identical to the donor's.")


if __name__ == "__main__":
    main()
