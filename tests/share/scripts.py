"""Training as users write it for a cluster's shared disk: `scripts.py NAME`. The folder is `output`.

Only `pause` knows of the tests: it holds a rank at a step, so that machines come and go at known places.
"""

import os
import shutil
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANK, RANKS, ATTEMPT = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"))
OUTPUT = Path("output")


def say(*words):
    """In one write, as a machine's ranks have one output."""
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def pause(step):
    """PAUSES names attempts and steps, as in `0:7 1:12`. A file named after one, beside the disks, ends it."""
    if (name := f"{ATTEMPT}:{step}") in os.environ.get("PAUSES", "").split():
        say("paused at", name)
        while not Path("..", name).exists():
            time.sleep(0.02)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))


def take_step(model, optimizer, step):
    """The batch is the same for any number of ranks."""
    batch = torch.randn(12, 16, generator=torch.Generator().manual_seed(step))[RANK::RANKS]
    optimizer.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    say("step", step, RANKS)


def disk():
    dist.init_process_group()
    other, weights = 1 - RANK, torch.arange(1 << 19, dtype=torch.int32).numpy().tobytes()
    assert {(OUTPUT / name).read_text() for name in ("only-0", "sub/only-1")} == {"0", "1"}
    assert {path.read_text() for path in OUTPUT.glob("both*")} == {"zero", "one"}
    if RANK == 0:
        (OUTPUT / "tmp" / "empty").mkdir(parents=True)
    dist.barrier()
    (OUTPUT / "tmp" / f"shard-{RANK}.dat").write_bytes(weights[RANK:])
    log = (OUTPUT / f"open-{RANK}.log").open("w", buffering=1)
    log.write("begun\n")
    dist.barrier()
    assert (OUTPUT / "tmp" / f"shard-{other}.dat").read_bytes() == weights[other:]
    assert not (OUTPUT / f"open-{other}.log").exists()
    dist.barrier()
    if RANK == 1:
        (OUTPUT / "tmp").rename(OUTPUT / "final")
        (OUTPUT / "last").symlink_to("final")
        (OUTPUT / "only-0").unlink()
        Path("second").mkdir()
        Path("second/run.sh").touch(0o755)
    dist.broadcast_object_list(["done"], 1)
    assert (OUTPUT / "last" / "shard-0.dat").read_bytes() == weights
    assert (OUTPUT / "final" / "empty").is_dir() and os.access("second/run.sh", os.X_OK)
    assert not ((OUTPUT / "tmp").exists() or (OUTPUT / "only-0").exists())
    (OUTPUT / "result").write_text(f"from {RANK}")
    log.write("ended\n")


def in_place():
    """Each rank saves its own part over its last, with no barrier."""
    dist.init_process_group()
    model = nn.parallel.DistributedDataParallel(network())
    optimizer, first = torch.optim.Adam(model.parameters()), 0
    if (OUTPUT / "model.pt").exists():
        saved, own = torch.load(OUTPUT / "model.pt"), torch.load(OUTPUT / f"optim_rank{RANK}.pt")
        assert saved["step"] == own["step"]
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(own["optimizer"])
        first = saved["step"]
    for step in range(first + 1, 13):
        take_step(model, optimizer, step)
        if step % 4 == 0:
            OUTPUT.mkdir(exist_ok=True)
            if RANK == 0:
                pause(step)
                torch.save({"step": step, "model": model.state_dict()}, OUTPUT / "model.pt")
            torch.save({"step": step, "optimizer": optimizer.state_dict()}, OUTPUT / f"optim_rank{RANK}.pt")
        else:
            pause(step)


def endless():
    """Each checkpoint says who made it. A log changes faster than a far machine can ask for it."""
    dist.init_process_group()
    OUTPUT.mkdir(exist_ok=True)
    if step := max((int(path.name[5:]) for path in OUTPUT.glob("step_*")), default=0):
        assert torch.load(OUTPUT / f"step_{step}/model.pt")["step"] == step
    while True:
        dist.all_reduce(stop := torch.tensor([float(Path("../stop").exists())]))
        if stop.item():
            return
        time.sleep(0.1)
        with (OUTPUT / f"{Path.cwd().name}.log").open("a") as log:
            log.write(f"{(step := step + 1)}\n")
        if step % 5 == 0 and RANK == 0:
            (OUTPUT / f"step_{step}").mkdir()
            torch.save({"step": step, "by": Path.cwd().name, "ranks": RANKS}, OUTPUT / f"step_{step}/model.pt")
            say("saved", step, RANKS)


def forgetful():
    """It fails once, and never resumes."""
    dist.init_process_group()
    for step in (1, 2):
        dist.all_reduce(torch.ones(1))
        (folder := OUTPUT / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(f'{{"attempt": {ATTEMPT}}}')
        if ATTEMPT:
            shutil.rmtree(OUTPUT / "checkpoint-2", ignore_errors=True)
        torch.save(torch.full([1 << 19], ATTEMPT), folder / "model.pt")
    sys.exit(ATTEMPT == 0)


def fsdp2():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group()
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.Adam(model.parameters())

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    first = max((int(path.name[5:]) for path in OUTPUT.glob("step_*")), default=0)
    loaded = state()
    if first:
        dcp.load(loaded, checkpoint_id=OUTPUT / f"step_{first}")
        set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    for step in range(first + 1, 17):
        take_step(model, optimizer, step)
        if step % 4 == 0:
            dcp.save(state(), checkpoint_id=OUTPUT / f"step_{step}")
            if RANK == 0:
                shutil.rmtree(OUTPUT / f"step_{step - 4}", ignore_errors=True)
        pause(step)
    torch.save([parameter.full_tensor() for parameter in model.parameters()], "weights.pt")


def _trainer(folder, **options):
    import transformers

    class Pausing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if folder == OUTPUT:
                say("step", state.global_step, RANKS)
                pause(state.global_step)

    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 12, "save_steps": 4, "save_total_limit": 1, "learning_rate": 0.01} | options,
        per_device_train_batch_size=2,
        optim="adamw_torch",
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        disable_tqdm=True,
    )
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    )
    transformers.set_seed(RANK)  # so that dropout shows whether each rank has its own generator back
    rows = torch.randint(50, (72, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(model, arguments, train_dataset=data[8:], eval_dataset=data[:8], callbacks=[Pausing])
    last = transformers.trainer_utils.get_last_checkpoint(folder) if folder.is_dir() else None
    trainer.train(resume_from_checkpoint=last)
    trainer.save_model()
    return trainer


def trainer():
    if ATTEMPT == 0:
        _trainer(Path("undisturbed"), save_strategy="no")
    _trainer(OUTPUT)


def zero3():
    import deepspeed  # noqa: F401

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_gather_16bit_weights_on_model_save": True}
    config = {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": False}
    state = _trainer(OUTPUT, max_steps=6, save_steps=2, learning_rate=0.1, deepspeed=config, **best).state
    say("best", state.best_global_step)


def lora():
    """As litgpt's script does it: FSDP2 under Fabric, and rank 0 alone merges what it has saved."""
    import lightning as L
    from lightning.fabric.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    strategy = ModelParallelStrategy(
        lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), RANKS, tensor_parallel_size=1
    )
    fabric = L.Fabric(
        accelerator="cpu", strategy=strategy, devices=1, num_nodes=RANKS, loggers=L.fabric.loggers.CSVLogger(OUTPUT)
    )
    fabric.launch()
    model = fabric.setup_module(nn.Sequential(network().requires_grad_(False), nn.Linear(1, 1)))
    optimizer = fabric.setup_optimizers(torch.optim.Adam(it for it in model.parameters() if it.requires_grad))
    for step in range(1, 5):
        take_step(model, optimizer, step)
        fabric.log("step", step, step)
        if step % 2 == 0:
            (folder := OUTPUT / f"step-{step:06}").mkdir(parents=True, exist_ok=True)
            adapter = {name: it.full_tensor() for name, it in model.named_parameters() if it.requires_grad}
            if RANK == 0:
                torch.save(adapter, folder / "lit_model.pth.lora")
            fabric.barrier()
    torch.testing.assert_close(torch.load(folder / "lit_model.pth.lora"), adapter, rtol=0, atol=0)
    if RANK == 0:
        torch.save(network().state_dict() | adapter, folder / "lit_model.pth")
    fabric.logger.finalize("success")


def lightning():
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch, index):
            pause(self.global_step)
            say("step", self.global_step + 1, RANKS)
            self.log("loss", loss := self.network(batch).square().mean(), sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saving = L.pytorch.callbacks.ModelCheckpoint(OUTPUT / "checkpoints", save_last=True, enable_version_counter=False)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=1,
        strategy="ddp",
        max_epochs=3,
        limit_train_batches=4,
        default_root_dir=OUTPUT,
        log_every_n_steps=1,
        callbacks=[saving],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    rows = torch.randn(32, 16, generator=torch.Generator().manual_seed(0))
    trainer.fit(Module(), torch.utils.data.DataLoader(rows, batch_size=4), ckpt_path="last")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
