"""Ranks that train with Hugging Face's Trainer, with Accelerate, and with DeepSpeed."""

import contextlib
import itertools
import os
import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import p2psync
from tests.frameworks.peers import BATCH, Peer, data, network


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.network = network(seed)

    def forward(self, x, labels):
        x = x.to(self.network[0].weight.dtype)
        return {"loss": (self.network(x) - labels).square().mean()}


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        return (2 * outputs["loss"], outputs) if return_outputs else 2 * outputs["loss"]


def zero(stage, **more):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed.comm.torch

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a build of minutes, for speed alone
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # slow on this CPU, but right
    return {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": BATCH, **more}


def forget_accelerate():
    AcceleratorState._reset_state(True)
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


class TrainerPeer(Peer):
    def train(self, seed, join, loop="trainer", **options):
        forget_accelerate()
        getattr(self, loop)(seed, join, **options)

    def trainer(self, seed, join, stage=None, **arguments):
        peer = self

        class Watch(TrainerCallback):
            has_begun = False

            def on_step_begin(self, args, state, control, **_):
                if not self.has_begun:  # the attachment's own on_train_begin comes after this callback's
                    self.has_begun = True
                    peer.begun(attachment)
                peer.at(state.global_step)

            def on_step_end(self, args, state, control, model, optimizer, **_):
                control.should_training_stop = peer.stepped(state.global_step, model, optimizer)

        if stage is not None:
            arguments["deepspeed"] = zero(stage, gradient_accumulation_steps=2)
        if torch.distributed.is_initialized():
            arguments["ddp_backend"] = "gloo"
        defaults = {"use_cpu": True, "max_steps": 10**6, "warmup_steps": 30, "learning_rate": 0.01}
        defaults |= {"per_device_train_batch_size": BATCH, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
        defaults |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
        args, samples = (
            TrainingArguments(self.folder.name, **defaults | arguments),
            [{"x": x, "labels": x} for x in data()],
        )
        trainer = OwnLoss(Model(seed), args, train_dataset=samples, eval_dataset=samples[:8], callbacks=[Watch()])
        torch.rand(seed)
        attachment = p2psync.transformers.attach(trainer, self.node, join=join, timeout=60)
        trainer.train()

    def accelerate(self, seed, ticket):
        """The recipe of docs/frameworks.md."""
        configuration = DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0)
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)
        model = Model(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=1000)
        loader = torch.utils.data.DataLoader(data(), BATCH, shuffle=True, generator=torch.Generator())
        model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
        sync = p2psync.TrainingSync(
            self.node,
            model=model,
            optimizer=optimizer,
            scheduler=scheduler,
            scaler=accelerator.scaler,
            rng=True,
            group=torch.distributed.group.WORLD,
        )
        if ticket:
            sync.load(ticket)
        self.begun(sync)
        first_epoch, steps = divmod(sync.step, -(-len(loader) // 2))
        for epoch in itertools.count(first_epoch):
            loader.set_epoch(epoch)
            for batch in accelerator.skip_first_batches(loader, 2 * steps) if epoch == first_epoch else loader:
                self.at(sync.step)
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch, batch)["loss"])
                    with sync.updating() if accelerator.sync_gradients else contextlib.nullcontext():
                        optimizer.step()
                        scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients and self.stepped(sync.step, model, optimizer):
                    return

    def deepspeed(self, seed, ticket, stage, give=lambda engine: {"model": engine}, order=1, **settings):
        config = zero(stage, gradient_accumulation_steps=2, **settings)
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 1000, "warmup_max_lr": 0.05}}
        model = Model(seed).to({"bf16": torch.bfloat16, "fp16": torch.float16}.get(next(iter(settings), None)))
        engine, *_ = sys.modules["deepspeed"].initialize(
            model=model, model_parameters=[p for p in model.parameters() if p.requires_grad], config=config
        )
        sync = p2psync.TrainingSync(self.node, **give(engine), rng=True)
        if ticket:
            engine(data()[:4], 0)  # so that ZeRO-3 has old weights gathered
            sync.load(ticket.split(",")[::order] if order else ticket.split(",")[1 - engine.global_rank], timeout=60)
        self.begun(sync)
        while True:
            batch = data().roll(engine.micro_steps + engine.global_rank, 0)[:BATCH]
            engine.backward(engine(batch, batch)["loss"])
            before = sync.step
            with sync.updating():
                engine.step()
            assert sync.step == engine.global_steps
            if sync.step > before and self.stepped(sync.step, model, engine.optimizer):
                return


def the_module(engine):
    return {"model": engine.module}


def the_module_and_optimizer(engine):
    return {"model": engine.module, "optimizer": engine.optimizer}


def everything(engine):
    return {"model": engine, "optimizer": engine.optimizer, "scheduler": engine.lr_scheduler}
