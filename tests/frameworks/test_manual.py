"""Each block of docs/frameworks.md runs as it is written: once to serve, and once to join the run that it left."""

import contextlib
import sys
from unittest import mock

import lightning
import pytest
import torch
from transformers import Trainer, TrainingArguments

import p2psync
from tests.docs import python_blocks
from tests.docs.pages import ROOT, blocks
from tests.frameworks import lightning_peer, trainer_peer
from tests.frameworks.peers import data
from tests.training.sides import sides_of

BLOCKS = blocks(ROOT / "docs" / "frameworks.md", "python")


class Reader(trainer_peer.TrainerPeer):
    needs_a_group = True

    def given(self, block, seed):
        trainer_peer.forget_accelerate()
        names = python_blocks.new_run()
        names |= {"p2psync": p2psync, "torch": torch, "dataset": data()[:, :4]}
        if "transformers" in block:
            args = TrainingArguments(
                self.folder.name, use_cpu=True, max_steps=2, save_strategy="no", ddp_backend="gloo"
            )
            names["model"], samples = trainer_peer.Model(seed), [{"x": x, "labels": x} for x in data()]
            names["trainer"] = Trainer(names["model"], args, train_dataset=samples)
        if "lightning" in block:
            names["trainer"] = lightning.Trainer(accelerator="cpu", max_epochs=1, **lightning_peer.QUIET)
            names["model"] = names["module"] = lightning_peer.module_of(lightning.pytorch, seed)
            names["loader"] = lightning_peer.loader_of("stateful")
        if "engine" in block:
            config = trainer_peer.zero(2, zero_allow_untested_optimizer=True)
            objects = {"model": names["model"], "optimizer": names["optimizer"]}
            names["engine"], *_ = sys.modules["deepspeed"].initialize(**objects, config=config)
            names["batches"] = lambda start: names["dataset"].split(4)[start:]
        if "fabric" in block:
            names["fabric"] = lightning.Fabric(accelerator="cpu", devices=1)
        return names

    def follow(self, block):
        """Whether both ended with the same weights."""
        weights, ticket = [], None
        with p2psync.Node(listen=None) as joiner:
            for seed, node in enumerate([self.node, joiner]):
                names = self.given(block, seed) | {"ticket": ticket}
                with mock.patch.object(p2psync, "Node", lambda node=node: contextlib.nullcontext(node)):
                    exec(block, names)
                weights.append(list(names["model"].parameters()))
                ticket = self.node.ticket
        return all(map(torch.equal, *weights))


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    yield from sides_of(Reader, tmp_path_factory)


@pytest.mark.parametrize("number", range(len(BLOCKS)))
def test_a_block_serves_and_joins(side, number):
    assert side(1).follow(BLOCKS[number]) == [True]
