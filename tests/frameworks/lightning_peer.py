"""Ranks that train with Lightning's Trainer, with Fabric, and with FSDP1."""

import importlib
import itertools
import random
import time

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import p2psync
from tests.frameworks.peers import BATCH, Peer, data, network


class Started(LightningEnvironment):
    """The ranks are running already."""

    creates_processes_externally = True

    def teardown(self):
        pass


def ranks():
    if not dist.is_initialized():
        return {"devices": 1}
    return {"devices": dist.get_world_size(), "strategy": "ddp", "plugins": [Started()]}


class ShuffledBatches:
    """A loader that can be resumed, for where torchdata is not installed."""

    def __init__(self):
        self.epoch, self.done, self.resumed = -1, 0, False

    def __len__(self):
        return len(data()) // BATCH

    def __iter__(self):
        if not self.resumed:
            self.epoch, self.done = self.epoch + 1, 0
        self.resumed = False
        return self

    def __next__(self):
        order = torch.randperm(len(data()), generator=torch.Generator().manual_seed(self.epoch))
        self.done += 1
        return data()[order.split(BATCH)[self.done - 1]]

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.done, self.resumed = state["epoch"], state["done"], True


class Noisy(torch.utils.data.Dataset):
    """It draws random numbers for each sample, as augmentations do."""

    def __len__(self):
        return len(data())

    def __getitem__(self, index):
        return data()[index] + torch.rand(()) + random.random()


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(len(data())))


def loader_of(kind):
    if kind == "own":
        return ShuffledBatches()
    if kind == "plain":
        return DataLoader(Noisy(), BATCH, shuffle=True, drop_last=True)
    if kind == "no length":
        return DataLoader(Stream(), BATCH)
    from torchdata.stateful_dataloader import StatefulDataLoader

    if dist.is_initialized():
        return StatefulDataLoader(data(), BATCH, sampler=DistributedSampler(data()), drop_last=True)
    return StatefulDataLoader(data(), BATCH, shuffle=True)


def module_of(package, seed, plateau=False):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network(seed)

        def training_step(self, batch, _):
            return (self.network(batch) - batch).square().mean()

        def validation_step(self, batch, _):
            self.log("loss", self.training_step(batch, 0), sync_dist=True)

        def configure_optimizers(self):
            optimizer, schedulers = torch.optim.AdamW(self.parameters(), 0.01), torch.optim.lr_scheduler
            last = schedulers.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5, factor=0.9)
            return [optimizer], [
                {"scheduler": schedulers.LinearLR(optimizer, total_iters=1000), "interval": "step"},
                {"scheduler": last, "monitor": "loss"}
                if plateau
                else {"scheduler": schedulers.StepLR(optimizer, 1, 0.99)},
            ]

    return Module()


QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class LightningPeer(Peer):
    def train(self, seed, join, loop="trainer", **options):
        getattr(self, loop)(seed, join, **options)

    def trainer(self, seed, join, package="lightning.pytorch", loader="stateful", averages=False, **options):
        peer, package = self, importlib.import_module(package)

        class Watch(package.Callback):
            def on_train_start(self, trainer, module):
                if join or not hooks:
                    peer.begun(attachment)
                self.step = trainer.global_step

            def on_train_batch_start(self, trainer, *_):
                peer.at(trainer.global_step)

            def on_train_batch_end(self, trainer, module, *_):
                if trainer.global_step > self.step:
                    self.step = trainer.global_step
                    if hooks and not join and self.step == 13:  # by when they have proved slow
                        peer.begun(attachment)
                    watched = torch.nn.ModuleList([module, *(one._average_model for one in averaging)])
                    trainer.should_stop = peer.stepped(self.step, watched, trainer.optimizers[0])

        class SlowAtRankZero(package.Callback):
            calls = 0

            def on_save_checkpoint(self, trainer, module, checkpoint):
                self.calls += 1
                time.sleep(0.1 * trainer.is_global_zero)
                checkpoint["steps"] = trainer.strategy.reduce(torch.tensor(trainer.global_step), reduce_op="sum").item()

            def on_load_checkpoint(self, trainer, module, checkpoint):
                assert checkpoint["steps"] == trainer.global_step * trainer.world_size

            def on_train_batch_start(self, trainer, *_):
                if not join and trainer.global_step == 12:
                    assert self.calls < 12

        averaging = [package.callbacks.WeightAveraging()] if averages else []
        hooks = [SlowAtRankZero()] if options.pop("slow_hook", False) else []
        module = module_of(package, seed, plateau=averages)
        options = {"accelerator": "cpu", "max_epochs": -1, "accumulate_grad_batches": 2, **QUIET, **ranks(), **options}
        trainer = package.Trainer(
            callbacks=[*averaging, *hooks, Watch()], **{"use_distributed_sampler": False, **options}
        )
        attachment = p2psync.lightning.attach(trainer, self.node, join=join, timeout=60)
        trainer.fit(module, loader_of(loader), DataLoader(data()[:8], BATCH))

    def fabric(self, seed, ticket):
        """The recipe of docs/frameworks.md."""
        fabric = lightning.Fabric(accelerator="cpu", **ranks())
        fabric.launch()
        model, dataset = network(seed), data()
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        sampler = DistributedSampler(dataset, fabric.world_size, fabric.global_rank)
        loader = DataLoader(dataset, BATCH, sampler=sampler, generator=torch.Generator())
        sync = p2psync.TrainingSync(self.node, model=model, optimizer=optimizer, rng=True, group=dist.group.WORLD)
        if ticket:
            sync.load(ticket)
        self.begun(sync)
        first_epoch, done = divmod(sync.step, len(loader))
        for epoch in itertools.count(first_epoch):
            sampler.set_epoch(epoch)
            for batch in itertools.islice(loader, done if epoch == first_epoch else 0, None):
                self.at(sync.step)
                fabric.backward(model(fabric.to_device(batch)).square().mean())
                with sync.updating():
                    optimizer.step()
                optimizer.zero_grad()
                if self.stepped(sync.step, model, optimizer):
                    return

    def fsdp1(self, seed, ticket, use_orig_params, units=(0, 4)):
        model, options = network(seed), {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        for unit in units:
            model[unit] = FullyShardedDataParallel(model[unit], **options)
        model = FullyShardedDataParallel(model, **options)
        optimizer = torch.optim.AdamW(model.parameters())
        sync = p2psync.TrainingSync(self.node, model=model, optimizer=optimizer, rng=True)
        if ticket:
            with torch.no_grad():
                model(data())  # which leaves the old weights gathered
            sync.load(ticket, timeout=60)
        self.begun(sync)
        while True:
            model(data().roll(sync.step + dist.get_rank(), 0)[:BATCH]).square().mean().backward()
            with sync.updating():
                optimizer.step()
            optimizer.zero_grad()
            if self.stepped(sync.step, model, optimizer):
                return
