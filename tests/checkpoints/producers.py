"""Programs that save checkpoints and load them again: `python -m tests.checkpoints.producers NAME ARGUMENTS...`."""

import os
import sys
from pathlib import Path

import torch

STEPS = 30


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=4096, n_positions=16))


def trainer(output, *, model=None, steps=STEPS, callbacks=()):
    from transformers import Trainer, TrainingArguments

    tokens = torch.randint(4096, (64, 16), generator=torch.Generator().manual_seed(1))
    arguments = TrainingArguments(
        output,
        max_steps=steps,
        save_steps=2,
        save_total_limit=1,
        per_device_train_batch_size=4,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return Trainer(model or gpt2(), arguments, train_dataset=data, callbacks=list(callbacks))


def doomed_trainer(output):
    """It stops after its first checkpoint until told to go on, and never finishes by itself."""
    from transformers import TrainerCallback

    class Waiting(TrainerCallback):
        def on_save(self, args, state, control, **_):
            print("saved", state.global_step, flush=True)
            if state.global_step in (2, 12, STEPS - 2):
                sys.stdin.readline()

    torch.set_num_threads(1)
    trainer(output, callbacks=[Waiting()]).train()


def sharded_rank(root, rank):
    """One of two ranks. They save with DeepSpeed and with torch.distributed.checkpoint, wait, and load the copies."""
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    import deepspeed
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    root = Path(root)
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=int(rank), world_size=2)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "torch_adam": True}},
    }
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 1))
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def step():
        engine.backward(loss := engine(torch.ones(2, 32) * (1 + int(rank))).square().mean())
        engine.step()
        return loss.item()

    whole = torch.arange(64.0).reshape(8, 8)
    mesh = init_device_mesh("cpu", (2,))
    for number in (1, 2):
        step()
        engine.save_checkpoint(root / "deepspeed")
        state = {"w": distribute_tensor(whole * number, mesh, [Shard(0)]), "step": number}
        dcp.save(state, checkpoint_id=root / f"dcp/step-{number}")
    expected = [step(), step()]
    print("saved", flush=True)
    sys.stdin.readline()
    assert engine.load_checkpoint(root / "deepspeed-copy")[0] is not None
    assert [step(), step()] == expected
    state = {"w": distribute_tensor(whole * 0, mesh, [Shard(0)]), "step": 0}
    dcp.load(state, checkpoint_id=root / "dcp-copy")
    assert torch.equal(state["w"].full_tensor(), whole * 2) and state["step"] == 2


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
