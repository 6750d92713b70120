"""Training as users write it, for any backend: `workloads.py FOLDER DEVICE NAME...`.

Each rank saves the weights that each workload ends with.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
DEVICE = torch.device(sys.argv[2])


def network(seed=RANK):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 200), nn.Tanh(), nn.Linear(200, 201), nn.Tanh(), nn.Linear(201, 1)).to(DEVICE)


def train(model, optimizer=None, steps=4):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    data = torch.Generator().manual_seed(RANK)
    for _ in range(steps):
        batch = torch.randn(8, 16, generator=data).to(DEVICE)
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def ddp():
    return train(DistributedDataParallel(network(), bucket_cap_mb=0.01))


def ddp_with_options():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network(), find_unused_parameters=True)
    model.register_comm_hook(None, fp16_compress_hook)
    return train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.001))


def uneven_inputs():
    with (model := DistributedDataParallel(network())).join():
        return train(model, steps=2 + RANK % 2)


def power_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

    model = DistributedDataParallel(network())
    model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook)
    return train(model)


def local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = DistributedDataParallel(network())
    model.register_comm_hook(
        PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=1), post_localSGD_hook
    )
    inner = torch.optim.SGD(model.parameters(), lr=0.05)
    return train(model, PostLocalSGDOptimizer(inner, PeriodicModelAverager(period=2, warmup_steps=1)))


def fsdp2():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    model = network(seed=0)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    train(model)
    checkpoint.save(model.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    checkpoint.load(
        state := {k: torch.zeros_like(v) for k, v in model.state_dict().items()}, checkpoint_id=FOLDER / "checkpoint"
    )
    return [tensor.full_tensor() for tensor in state.values()]


def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(60, 60), nn.Tanh(), nn.Linear(60, 60)).to(DEVICE)
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    model(torch.ones(2, 60, device=DEVICE)).square().sum().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    assert isinstance(gradients[0], DTensor)
    return [
        g.redistribute(placements=[Shard(g.dim() - 1)]).redistribute(placements=[Replicate()]).to_local()
        for g in gradients
    ]


def trainer_with_zero3():
    import deepspeed
    import transformers

    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    arguments = transformers.TrainingArguments(
        FOLDER / "trainer",
        max_steps=3,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        optim="adamw_torch",
        use_cpu=DEVICE.type == "cpu",
        ddp_backend="gloo",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        deepspeed={"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"},
    )
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    rows = torch.randint(50, (32, 8), generator=torch.Generator().manual_seed(0))
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train()
    assert trainer.model_wrapped.zero_optimization_stage() == 3
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return [parameter.detach().clone() for parameter in model.parameters()]


def lightning():
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, index):
            loss = self.network(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(accelerator=DEVICE.type, devices=1, strategy="ddp", max_epochs=1, **quiet)
    rows = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
    trainer.fit(module := Module(), torch.utils.data.DataLoader(rows, batch_size=4))
    assert trainer.world_size == dist.get_world_size() > 1
    return list(module.parameters())


if __name__ == "__main__":
    for name in sys.argv[3:]:
        if name not in ("lightning", "trainer_with_zero3") and not dist.is_initialized():
            dist.init_process_group("gloo")
        torch.save([tensor.detach().cpu() for tensor in globals()[name]()], FOLDER / f"{name}.{RANK}.pt")
    (FOLDER / f"backend.{RANK}").write_text(dist.get_backend())
    dist.barrier()
    dist.destroy_process_group()
