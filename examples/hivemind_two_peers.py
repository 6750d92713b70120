"""Two hivemind peers fine-tune a sentence encoder. The second starts late, from random weights.

    python examples/hivemind_two_peers.py [MODEL]

It needs `hivemind` and `transformers`, and downloads the model from Hugging Face. All else stays on
this machine. The only line that is not plain hivemind is the import of `Optimizer`.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import multiprocessing
import time
from typing import Any

import hivemind
import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from p2psync.hivemind import Optimizer

EPOCHS_ALONE, EPOCHS_IN_ALL = 1, 2
BATCHES_PER_EPOCH = 8
PAIRS = [
    ("How do I resume a download?", "Keep the verified chunks and ask for the rest."),
    ("Why is the link slow?", "A little loss on a long path throttles one TCP stream."),
    ("What does Adam store?", "Two running moments for every parameter."),
    ("Can a peer behind NAT join?", "Yes, because it only has to dial out."),
]


class Peer:
    def __init__(self, name: str, model_name: str, initial_peers: list[str]) -> None:
        multiprocessing.set_start_method("fork", force=True)  # hivemind works with no other
        self.name = name
        # Between machines, leave out nat_port_map and pass host_maddrs=["/ip4/0.0.0.0/tcp/0"].
        self.dht = hivemind.DHT(initial_peers, nat_port_map=False, start=True)
        self.tokenizer = AutoTokenizer.from_pretrained(model_name)
        if initial_peers:
            self.model = AutoModel.from_config(AutoConfig.from_pretrained(model_name))
        else:
            self.model = AutoModel.from_pretrained(model_name)
        self.optimizer = Optimizer(
            dht=self.dht,
            run_id="example",
            params=self.model.parameters(),
            optimizer=functools.partial(torch.optim.AdamW, lr=2e-5),
            batch_size_per_step=len(PAIRS),
            target_batch_size=BATCHES_PER_EPOCH * len(PAIRS),
            matchmaking_time=4.0,
            delay_state_averaging=False,
            average_state_every=EPOCHS_IN_ALL,
        )

    def train_until(self, epoch: int) -> None:
        while self.optimizer.local_epoch < epoch:
            questions, answers = map(self._embed, zip(*PAIRS, strict=True))
            loss = torch.nn.functional.cross_entropy(20 * questions @ answers.T, torch.arange(len(PAIRS)))
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            time.sleep(0.3)  # as if the batch were of a real size, so that the peers hear of each other's progress

    def _embed(self, texts: tuple[str, ...]) -> torch.Tensor:
        hidden = self.model(**self.tokenizer(list(texts), padding=True, return_tensors="pt")).last_hidden_state
        return torch.nn.functional.normalize(hidden[:, 0])

    def show_state(self) -> None:
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            digest.update(parameter.detach().numpy())
        print(f"{self.name}: epoch {self.optimizer.local_epoch}, sha256 {digest.hexdigest()[:16]}", flush=True)

    def finish(self) -> None:
        self.train_until(EPOCHS_IN_ALL)
        print(f"{self.name}: finished epoch {self.optimizer.local_epoch}", flush=True)
        self.optimizer.shutdown()


def join(model_name: str, initial_peers: list[str], pipe: Any) -> None:
    peer = Peer("second", model_name, initial_peers)
    pipe.recv()
    peer.optimizer.load_state_from_peers()
    peer.show_state()
    pipe.send("loaded")
    peer.finish()
    peer.dht.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    model_name = parser.parse_args().model

    peer = Peer("first", model_name, [])
    addresses = [str(address) for address in peer.dht.get_visible_maddrs()]
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    second = spawn.Process(target=join, args=(model_name, addresses, theirs))
    second.start()
    theirs.close()

    peer.train_until(EPOCHS_ALONE)
    peer.show_state()
    ours.send("ready")
    ours.recv()  # only so that the two digests can be compared: a donor need not wait
    peer.finish()
    second.join()
    peer.dht.shutdown()
    raise SystemExit(second.exitcode)


if __name__ == "__main__":
    main()
