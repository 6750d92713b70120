"""Members that average under Trainer and under Lightning."""

import hashlib
import time
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from transformers import Trainer, TrainingArguments

import p2psync
from tests.frameworks import lightning_peer, trainer_peer
from tests.frameworks.peers import BATCH, Peer, data

STEPS, PEAK = 175, 0.01


def digest(state):
    return hashlib.sha256(b"".join(state[name].numpy(force=True).tobytes() for name in sorted(state))).hexdigest()


class AveragingPeer(Peer):
    """The founder goes slowly until the other is in its rounds, and is then the faster of the two."""

    lag = 0

    def average(self, framework, join, **options):
        self.join, self.warnings, self.trace, self.has_company = join, [], [], False
        trainer_peer.forget_accelerate()
        model, saved = getattr(self, framework)(int(join is not None), **options)
        facts = {"model": digest(model.state_dict()), "saved": saved and digest(saved), "warnings": self.warnings}
        return facts | {"trace": self.trace, "has_company": self.has_company}

    def resume(self, framework):
        """A member is far behind the group after its first epoch. Returns the trace from its checkpoint there."""
        self.join, self.has_company, checkpoint = None, True, None
        for self.lag in (STEPS - 12, 0):
            self.trace = []
            trainer_peer.forget_accelerate()
            getattr(self, framework)(0, checkpoint=checkpoint)
            checkpoint = str(self.output / {"trainer": "checkpoint-7", "lightning": "step=7.ckpt"}[framework])
        return self.trace

    def note(self, run, batch, optimizer):
        """As a step begins."""
        sync = run.sync
        if not self.trace and self.lag:
            sync._run.ahead = self.lag  # as a round with a faster member does
        if not (self.trace or self.join or self.has_company):
            self.pipe.send(run.gather_ticket())
        self.trace.append((sync.step, sync.run_step, optimizer.param_groups[0]["lr"], batch[0, 0].item()))
        told = torch.tensor(int(bool(sync.last_round and len(sync.last_round.members) == 2)))
        if dist.is_initialized():
            dist.broadcast(told, 0)
        self.has_company |= bool(told)
        time.sleep(0.2 if self.join else 0 if self.has_company else 0.2)

    def trainer(self, seed, checkpoint=None, **more):
        peer = self

        class Noting(Trainer):
            def training_step(self, model, inputs, *rest):
                peer.note(attachment, inputs["x"], self.optimizer)
                return super().training_step(model, inputs, *rest)

        self.output = folder = Path(self.folder.name) / str(time.monotonic_ns())
        options = {"use_cpu": True, "max_steps": STEPS, "learning_rate": PEAK, "per_device_train_batch_size": BATCH}
        options |= {
            "save_steps": 7 if self.lag else 10**6,
            "logging_strategy": "no",
            "disable_tqdm": True,
            "report_to": [],
            **more,
        }
        args = TrainingArguments(str(folder), ddp_backend="gloo" if dist.is_initialized() else None, **options)
        trainer = Noting(trainer_peer.Model(seed), args, train_dataset=[{"x": x, "labels": x} for x in data()])
        attachment = p2psync.transformers.attach(trainer, self.node, join=self.join, timeout=60, average=True)
        trainer.train(checkpoint)
        return trainer.model, load_file(next(folder.glob("checkpoint-*/*.safetensors"))) if args.should_save else None

    def lightning(self, seed, seeded=False, checkpoint=None, **more):
        peer = self

        class Module(type(lightning_peer.module_of(lightning.pytorch, seed))):
            def training_step(self, batch, index):
                peer.note(attachment, batch, self.trainer.optimizers[0])
                return super().training_step(batch, index)

            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.parameters(), PEAK)
                scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
                return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        self.output = Path(self.folder.name) / str(time.monotonic_ns())
        saving = lightning.pytorch.callbacks.ModelCheckpoint(self.output, "{step}", save_top_k=-1 if self.lag else 1)
        options = lightning_peer.QUIET | lightning_peer.ranks() | {"enable_checkpointing": True, "callbacks": [saving]}
        world = dist.get_world_size() if dist.is_initialized() else 1
        trainer = lightning.Trainer(
            max_epochs=STEPS // 7, limit_val_batches=0, **{"accelerator": "cpu", **options, **more}
        )
        attachment = p2psync.lightning.attach(trainer, self.node, join=self.join, timeout=60, average=True)
        generator = torch.Generator().manual_seed(0) if seeded else None
        loader = torch.utils.data.DataLoader(data(), BATCH // world, shuffle=True, generator=generator)
        trainer.fit(module := Module(), loader, ckpt_path=checkpoint)
        return module, torch.load(saving.best_model_path, weights_only=False)["state_dict"]

    def sharded(self):
        from torch.distributed.fsdp import fully_shard

        try:
            p2psync.TrainingSync(self.node, model=fully_shard(torch.nn.Linear(4, 4)), average=True)
        except TypeError as error:
            return str(error)
