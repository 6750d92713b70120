"""Ways of training, sound and not: `drifting.py FOLDER NAME...`, with torchrun's variables set.

Each is a job of its own, in the same processes. A rank writes how each ended to FOLDER/RANK.json.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import p2psync
import p2psync.distributed
from tests.support import wait_until

FOLDER, RANK, SIZE = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
IS_ODD = RANK == SIZE - 1
"""The rank that does something else, where one does."""
JOIN = dict(vars(Join))
steps_taken = 0


def network(seed=0, outputs=8):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, outputs))


def adam(model, lr=0.01, **options):
    return torch.optim.AdamW(model.parameters(), lr, **options)


def loss(model, seed=RANK):
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(1000 * seed + steps_taken))
    dtype = next(model.parameters()).dtype
    return (model(batch.to(dtype)) - 1).square().mean()


def train(model, *optimizers, steps=12, before_step=lambda: None, seed=RANK):
    global steps_taken
    for _ in range(steps):
        loss(model, seed).backward()
        is_skipped = before_step()
        for optimizer in () if is_skipped is True else optimizers:
            optimizer.step()
        model.zero_grad()
        steps_taken += 1


def average_gradients(model, group=None):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, group)


def average_weights(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.data, dist.ReduceOp.AVG)


def sharded(*shape):
    mesh = init_device_mesh("cpu", shape or (SIZE,), mesh_dim_names=("replicate", "shard")[-len(shape or "1") :])
    return fully_shard(network(), mesh=mesh)


def resumed(model):
    """Only the optimizer's step tells it from a new one."""
    optimizer = adam(model)
    for parameter in model.parameters() if IS_ODD else ():
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(10.0), **moments}
    return optimizer


@torch.no_grad()
def disturb(model, step, amount=0.1):
    if IS_ODD and steps_taken == step:
        for parameter in model.parameters():
            parameter.add_(amount)


# These drift


def ddp_with_another_rate():
    train(model := DDP(network()), adam(model, 0.01 + 0.001 * IS_ODD), steps=200)


def ddp_for_one_step():
    train(model := DDP(network()), adam(model, betas=(0.9, 0.9999 if IS_ODD else 0.999)), steps=1)


def ddp_with_another_optimizer():
    model = DDP(network())
    train(model, torch.optim.SGD(model.parameters(), 0.01) if IS_ODD else adam(model))


def ddp_resumed_on_one_rank():
    train(model := DDP(network()), resumed(model))


def ddp_with_weights_loaded_on_one_rank():
    disturb(model := DDP(network()), 0, 0.002)
    train(model, adam(model))


def ddp_disturbed_late():
    train(model := DDP(network()), adam(model), steps=200, before_step=lambda: disturb(model, 70, 0.02))


def ddp_disturbed_in_the_last_step():
    train(model := DDP(network()), adam(model), steps=19, before_step=lambda: disturb(model, 18))


def ddp_skipping_a_step_on_one_rank():
    model = DDP(network())
    train(model, torch.optim.SGD(model.parameters(), 0.01), steps=40, before_step=lambda: IS_ODD and steps_taken == 20)


def ddp_stepped_with_a_closure():
    optimizer = adam(model := DDP(network()), weight_decay=0.1 * IS_ODD)
    for _ in range(3):
        optimizer.step(lambda: (optimizer.zero_grad(), loss(model).backward()))


def own_all_reduce_without_a_broadcast():
    train(model := network(RANK), adam(model), before_step=lambda: average_gradients(model))


def second_optimizer_with_another_rate():
    model = DDP(network())
    train(model, adam(model.module[0]), adam(model.module[2], 0.02 + 0.01 * IS_ODD))


def zero_redundancy_with_another_rate():
    zero_redundancy(0.01 + 0.01 * IS_ODD)


def zero_redundancy_resumed_on_one_rank():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    state = resumed(model).state
    optimizer.optim.state.update({own: state[own] for own in optimizer.optim.param_groups[0]["params"]})
    train(model, optimizer)


def ddp_with_another_clipping():
    def clip():
        nn.utils.clip_grad_norm_(model.parameters(), 0.02 if IS_ODD else 0.01)

    train(model := DDP(network()), torch.optim.SGD(model.parameters(), 0.1), before_step=clip)


def ddp_with_another_accumulation():
    optimizer = adam(model := DDP(network()))
    train(model, optimizer, before_step=lambda: IS_ODD and steps_taken % 2 == 0)


def diloco_with_another_outer_rate():
    diloco(0.7 - 0.2 * IS_ODD)


def fsdp2_with_another_rate():
    train(model := sharded(), adam(model, 0.01 + 0.01 * IS_ODD))


def fsdp2_resumed_on_one_rank():
    train(model := sharded(), resumed(model))


def fsdp2_with_a_schedule_that_parts_in_the_last_step():
    def schedule():
        optimizer.param_groups[0]["lr"] = 0.001 if IS_ODD and steps_taken == 18 else 0.01

    train(model := sharded(), optimizer := adam(model), steps=19, before_step=schedule)


def fsdp1_with_another_rate():
    fsdp1(0.01 + 0.01 * IS_ODD)


def hsdp_disturbed():
    train(model := sharded(2, 2), adam(model), before_step=lambda: disturb(model, 3))


def pipeline_with_another_rate_in_a_stage():
    pipeline(0.01 * IS_ODD)


# These do not


def ddp_with_clipping_accumulation_and_a_checkpoint_on_one_rank():
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = DDP(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(5):
        with model.no_sync():
            loss(model, RANK + 7).backward()
        train(model, optimizer, steps=1, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        dist.all_reduce(torch.ones(8))
        if IS_ODD:
            get_state_dict(model, optimizer)  # which takes a step
    disturb(model, steps_taken)  # as loading the best weights does


def other_rounding():
    """As two kinds of GPU would have it."""

    def clip():
        for parameter in model.parameters():
            parameter.grad *= 1 + 2e-7 * IS_ODD

    for dtype in (torch.float32, torch.bfloat16):
        model = DDP(network().to(dtype))
        train(model, adam(model, 0.01 * (1 + 1e-7 * IS_ODD), fused=IS_ODD), steps=70, before_step=clip)


def other_rounding_in_matrix_products():
    def clip():
        for parameter in model.parameters():
            parameter.grad *= 1 + 1e-3 * IS_ODD  # which changes how it rounds to 16 bits

    if hasattr(torch.optim, "Muon"):
        torch.manual_seed(0)
        model = DDP(nn.Sequential(nn.Linear(8, 64, bias=False), nn.Tanh(), nn.Linear(64, 64, bias=False)))
        train(model, torch.optim.Muon(model.parameters(), 0.01), before_step=clip)


def compiled(model, optimizer, **options):
    graphs = []
    step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph, **options)
    try:
        train(model, steps=4, before_step=step)
    finally:
        assert len(graphs) == 1


def a_compiled_step_with_another_rate():
    compiled(model := DDP(network()), adam(model, 0.01 + 0.01 * IS_ODD))


def a_step_compiled_whole():
    class Descent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.sub_(parameter.grad, alpha=0.01)

    compiled(model := DDP(network()), Descent(model.parameters(), {}), fullgraph=True)


def skipped_by_a_grad_scaler():
    model, scaler = DDP(network()), torch.amp.GradScaler("cpu")
    for optimizer in (adam(model), adam(model, fused=True)):
        for step in range(6):
            scaler.scale(loss(model) * (torch.inf if IS_ODD and step in (0, 3) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def uneven_inputs():
    optimizer = adam(model := DDP(network()))
    for epoch in range(3):  # each rank's momentum is its own from the second on
        with model.join():
            train(model, optimizer, steps=2 + (RANK + epoch) % 2)


def post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    for period in (1, 3):
        model = DDP(network())
        model.register_comm_hook(PostLocalSGDState(None, dist.new_subgroups(SIZE // 2)[0], 3), post_localSGD_hook)
        train(model, PostLocalSGDOptimizer(adam(model), PeriodicModelAverager(period, 3)), steps=19)


def weights_averaged_before_every_step():
    train(model := network(), adam(model, 0.01 * (RANK + 1)), steps=19, before_step=lambda: average_weights(model))


def local_steps_between_shared_ones():
    optimizer = adam(model := DDP(network()))
    for _ in range(4):
        with model.no_sync():
            train(model, optimizer, steps=2 + RANK)
        train(model, optimizer, steps=1)
        average_weights(model)


def diloco(rate=0.7):
    inner = adam(model := network(), 0.01 + 0.01 * RANK)
    shared = nn.utils.parameters_to_vector(model.parameters()).detach()
    outer = torch.optim.SGD([shared], rate, momentum=0.9, nesterov=True)
    for _ in range(4):
        train(model, inner, steps=3 + RANK)
        shared.grad = shared - nn.utils.parameters_to_vector(model.parameters()).detach()
        dist.all_reduce(shared.grad, dist.ReduceOp.AVG)
        outer.step()
        nn.utils.vector_to_parameters(shared.clone(), model.parameters())


def experts_that_ddp_ignores():
    model = nn.Sequential(network(), network(1))
    DDP._set_params_and_buffers_to_ignore_for_model(model, [f"1.{name}" for name, _ in model[1].named_parameters()])
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0.01 * (RANK + 1)}]
    train(DDP(model), torch.optim.AdamW(groups))


def terms_of_a_sum():
    """A row-parallel layer by hand. Each rank's bias is its own, and all have the same gradient."""
    from torch.distributed.nn.functional import all_reduce

    (model := network(RANK)).register_forward_hook(lambda _, __, output: all_reduce(output))
    train(model, adam(model), steps=19, seed=0)


def a_sweep_of_rates():
    dist.all_reduce(torch.ones(1000))  # the statistics of a data set
    train(
        model := network(), adam(model, 0.01 * (RANK + 1)), seed=0, before_step=lambda: dist.all_reduce(torch.ones(1))
    )


def zero_redundancy(rate=0.01):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    train(model := DDP(network()), ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=rate))


def zero_redundancy_that_parts_an_lstms_biases():
    """The two have one shape and one gradient."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Recurrent(nn.LSTMCell):
        def forward(self, batch):
            return super().forward(batch)[0]

    model = DDP(nn.Sequential(Recurrent(8, 7), nn.Linear(7, 3, bias=False)))
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01))


def head_first(model, optimizer):
    """Only the last bias is trained at first, and one rank has all of its state."""

    def freeze():
        for parameter in list(model.parameters())[:-1] if steps_taken < 3 else ():
            parameter.grad = None

    train(model, optimizer, before_step=freeze)


def zero_redundancy_with_gradual_unfreezing():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    head_first(model := DDP(network()), ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01))


def fsdp1_with_gradual_unfreezing():
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=True)
    head_first(model, adam(model))


def several_optimizers():
    model, probe = DDP(network()), network(RANK)
    first, second, own = adam(model.module[0]), torch.optim.SGD(model.module[2].parameters(), 0.1), adam(probe, 0.5)
    for step in range(9):
        train(probe, own, steps=int(IS_ODD))
        train(model, *[first, second][: 1 + step % 2], steps=1)


def fsdp2():
    train(model := sharded(), adam(model), steps=19)


def fsdp1(rate=0.01):
    for flag in (True, False):
        model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=flag)
        train(model, adam(model, rate), steps=3)


def hsdp():
    train(model := sharded(2, 2), adam(model))


def hsdp_whose_replicas_train_alone():
    model = sharded(2, 2)
    replicas = next(model.parameters()).device_mesh.get_group("replicate")
    optimizer = adam(model, 0.01 * (1 + RANK // 2))
    for _ in range(3):
        for _ in range(2 + RANK // 2):
            for parameter in model.parameters():
                parameter.grad = torch.full_like(parameter, RANK)
            optimizer.step()
        for parameter in model.parameters():
            dist.all_reduce(parameter.detach().to_local(), dist.ReduceOp.AVG, replicas)


def pipeline(excess=0.0):
    """Two stages of two replicas. The stages have the same shapes, and rates of their own."""
    stage, other = RANK // 2, RANK ^ 2
    model = DDP(network(stage), process_group=dist.new_subgroups(2)[0])
    optimizer = adam(model, 0.01 * (stage + 1) + excess)
    for _ in range(10):
        passed = torch.randn(4, 8, generator=torch.Generator().manual_seed(RANK))
        if stage == 0:
            dist.send((output := model(passed)).detach(), other)
            dist.recv(gradient := torch.empty(4, 8), other)
            output.backward(gradient)
        else:
            dist.recv(passed, other)
            model(passed.requires_grad_()).square().mean().backward()
            dist.send(passed.grad, other)
        dist.all_reduce(torch.ones(1000))
        optimizer.step()
        optimizer.zero_grad()


def drift_that_is_allowed():
    train(model := DDP(network()), adam(model, 0.01 + 0.01 * IS_ODD))


# Frameworks


def trainer(resume=False, stage=None, rate=0.01):
    import transformers
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    zero = None
    if stage is not None:
        import deepspeed

        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None  # those of the previous job
        zero = {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": "auto"}
    arguments = transformers.TrainingArguments(
        disk := FOLDER / f"disk{RANK}",
        max_steps=8,
        per_device_train_batch_size=2,
        learning_rate=rate,
        weight_decay=0.01,
        optim="adamw_torch",
        use_cpu=True,
        ddp_backend="gloo",
        save_strategy="no" if zero else "steps",
        save_steps=3,
        report_to=[],
        disable_tqdm=True,
        deepspeed=zero,
    )
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (64, 8))]
    checkpoint = disk / "checkpoint-3"
    transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows).train(
        str(checkpoint) if resume and (checkpoint / "trainer_state.json").exists() else None
    )


def trainer_resumed_where_the_checkpoint_is():
    trainer(resume=True)


def zero(stage, excess=0.0):
    return lambda: trainer(stage=stage, rate=0.01 + excess * IS_ODD)


zero1, zero2, zero3 = map(zero, (1, 2, 3))
zero2_with_another_rate, zero3_with_another_rate = zero(2, 0.01), zero(3, 0.01)


def torch_is_as_it_was():
    optimizers = sys.modules["torch.optim.optimizer"]
    has_hooks = optimizers._global_optimizer_pre_hooks or optimizers._global_optimizer_post_hooks
    return not (dist.is_initialized() or has_hooks) and vars(Join) == JOIN


def run(name, node, ticket):
    global steps_taken
    steps_taken, options = 0, {"allow_drift": True} if name == "drift_that_is_allowed" else {}
    place = {"join": ticket, "rank": RANK} if RANK else {"world_size": SIZE}
    p2psync.distributed.init_process_group(node, **place, **options)
    try:
        try:
            globals()[name]()
        finally:
            dist.destroy_process_group()
    except RuntimeError as error:
        return {"error": str(error), "steps": steps_taken, "is_clean": torch_is_as_it_was()}
    return {"error": None, "steps": steps_taken, "is_clean": torch_is_as_it_was()}


if __name__ == "__main__":
    ends = {}
    with contextlib.ExitStack() as stack:
        for name in sys.argv[2:]:
            node = stack.enter_context(p2psync.Node(listen="127.0.0.1:0"))
            if RANK == 0:
                (FOLDER / "new").write_text(node.ticket)
                (FOLDER / "new").rename(FOLDER / name)
            wait_until((FOLDER / name).exists, 170)
            ends[name] = run(name, node, (FOLDER / name).read_text())
            (FOLDER / f"{RANK}.json").write_text(json.dumps(ends))
