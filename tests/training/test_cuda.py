"""Training state on a GPU."""

import functools

import pytest
import torch
from torch import nn

import p2psync
from p2psync._training.fingerprint import Fingerprinter
from tests.staging.fixtures import fall_behind, last_gpu
from tests.support import assert_same
from tests.training.runs import Ema, Net, Run, two_groups


def on_gpu(width=512):
    return Net(width).cuda()


def host_copy(state):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), state)


def devices(optimizer):
    return [{key: value.device for key, value in state.items()} for state in optimizer.state_dict()["state"].values()]


def assert_joins(old, new):
    new.sync.load(old.node.ticket, timeout=60)
    assert devices(new.optimizer) == devices(old.optimizer)
    assert_same(host_copy(new.state()), host_copy(old.state()))
    assert_same(host_copy(new.train(3).state()), host_copy(old.train(3).state()))


def test_weights_and_moments_go_through_pinned_memory_both_ways(fake_driver, donor, joiner):
    def run(node, value):
        model = nn.ParameterList([nn.Parameter(torch.full((300, 300), value).to("cuda"))])
        optimizer = torch.optim.Adam(model.parameters())
        return model[0], optimizer, p2psync.TrainingSync(node, model=model, optimizer=optimizer)

    (weight, optimizer, old), (new_weight, new_optimizer, new) = run(donor, 1.0), run(joiner, 2.0)
    later, moment = torch.full((300, 300), 3.0).to("cuda"), torch.full((300, 300), 4.0).to("cuda")
    with torch.cuda.stream(torch.cuda.Stream()), old.updating():
        weight.detach().copy_(later)  # the fake's streams run nothing until they are waited for
        optimizer.state[weight].update(step=torch.tensor(1.0), exp_avg=moment)
    new.load(donor.ticket, timeout=60)
    state = new_optimizer.state[new_weight]
    assert state["exp_avg"].is_cuda and state["step"].is_cpu
    assert [fake_driver.torch.bytes_behind(t).unique().item() for t in (new_weight, state["exp_avg"])] == [3, 4]
    assert donor._engine.stager.pinned_bytes and joiner._engine.stager.pinned_bytes


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_fingerprint_notices_one_changed_element_on_any_device(cuda, layout):
    values = torch.randn(1024, 768) if layout == "contiguous" else torch.randn(768, 1024).t()
    tensors, fingerprinter = [torch.ones(7).to(cuda), values.to(last_gpu())], Fingerprinter()
    fingerprint = fingerprinter.take(tensors)
    assert fingerprint.first_change(tensors) is None
    assert fingerprint.first_change(tensors, read=lambda tensor: tensor.cpu()) is None
    values[3, 5] += 1
    tensors[1].data.copy_(values)  # which torch does not count
    assert fingerprint.first_change(tensors) == 1
    assert fingerprinter.take(tensors).first_change(tensors) is None


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
class TestOnARealGpu:
    @pytest.mark.parametrize(
        ("kind", "flags"),
        [
            ("AdamW", {}),
            ("AdamW", {"fused": True}),
            ("AdamW", {"capturable": True}),
            ("NAdam", {}),
            ("ASGD", {}),
            ("Adagrad", {}),
            ("SGD", {"momentum": 0.9, "fused": True}),
        ],
    )
    def test_a_joiner_stays_bit_identical(self, donor, joiner, kind, flags):
        def run(node, seed):
            return Run(
                node,
                seed,
                model=on_gpu,
                optimizer=lambda model: getattr(torch.optim, kind)(two_groups(model), lr=0.01, **flags),
                extra=lambda model: {"ema": Ema(model)},
                scaler=torch.amp.GradScaler("cuda", growth_interval=3),
            )

        assert_joins(run(donor, 0).train(4), run(joiner, 1))
        assert donor._engine.stager.pinned_bytes and joiner._engine.stager.pinned_bytes

    def test_a_cpu_run_is_joined_on_the_gpu(self, donor, joiner):
        old, new = Run(donor, 0, model=functools.partial(Net, 512)).train(2), Run(joiner, 1, model=on_gpu)
        new.sync.load(donor.ticket, timeout=60)
        assert_same(host_copy(new.state()), host_copy(old.state()))
        assert all(state["exp_avg"].is_cuda and state["step"].is_cpu for state in new.optimizer.state.values())
        new.train()

    def test_the_gpus_generator_is_taken_over(self, donor, joiner):
        Run(donor, 0, model=on_gpu, rng=True).train()
        theirs = torch.rand(4, device="cuda").tolist()
        Run(joiner, 1, model=on_gpu, rng=True).sync.load(donor.ticket, timeout=60)
        assert torch.rand(4, device="cuda").tolist() == theirs

    def test_a_block_never_waits_for_the_gpu(self, donor):
        def model():
            net = on_gpu()
            net.register_buffer("table", torch.ones(1 << 21, device="cuda"))
            return net

        old = Run(donor, 0, model=model, scaler=torch.amp.GradScaler("cuda"), rng=True).train(2)
        torch.cuda.set_sync_debug_mode("error")
        try:
            with old.sync.updating():
                old.model.table = old.model.table + 1  # so that it is sampled in a new place
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert old.sync.step == 3

    def test_a_snapshot_follows_the_work_queued_on_a_side_stream(self, donor, joiner):
        model = on_gpu()
        sync = p2psync.TrainingSync(donor, model=model)
        joiner.fetch(donor.ticket, timeout=60)  # opening the device waits for it, which would hide the race
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            with sync.updating():
                for _ in range(20):
                    fall_behind()
                model.middle.weight.fill_(7)
                model.norm.running_mean.fill_(7)
            model.norm.running_mean.fill_(8)
        state = joiner.fetch(donor.ticket, step=1, timeout=60).state["model"]
        assert (state["middle.weight"] == 7).all() and (state["norm.running_mean"] == 7).all()

    def test_a_captured_graph_goes_on_from_the_loaded_state(self, donor, joiner):
        def run(node, seed):
            def optimizer(model):
                return torch.optim.Adam(model.parameters(), lr=torch.tensor(0.01 + seed).cuda(), capturable=True)

            return Run(node, seed, model=on_gpu, optimizer=optimizer, scheduler=None)

        old, new = run(donor, 0).train(4), run(joiner, 1).train(2)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            new.optimizer.step()
        new.sync.load(donor.ticket, timeout=60)
        for ours, theirs in zip(new.model.parameters(), old.model.parameters(), strict=True):
            ours.grad.copy_(theirs.grad)
        graph.replay()
        old.optimizer.step()
        assert_same(host_copy(new.state()), host_copy(old.state()))

    def test_loading_needs_no_second_copy_on_the_gpu(self, donor, joiner):
        old, new = (Run(node, seed, model=lambda: on_gpu(2048)) for seed, node in enumerate([donor, joiner]))
        old.train(2)
        moments = 2 * sum(parameter.nbytes for parameter in new.model.parameters())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        new.sync.load(donor.ticket, timeout=60)
        assert torch.cuda.max_memory_allocated() - before < 1.1 * moments


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
def test_shards_that_are_offloaded_to_the_cpu_are_loaded_there(stack, tmp_path, monkeypatch, donor, joiner):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    stack.callback(torch.distributed.destroy_process_group)
    moments = []
    for node in (donor, joiner):
        model = fully_shard(nn.Linear(64, 64), offload_policy=CPUOffloadPolicy())
        optimizer = torch.optim.Adam(model.parameters())
        sync = p2psync.TrainingSync(node, model=model, optimizer=optimizer)
        if node is donor:
            model.weight.grad = torch.ones_like(model.weight)
            with sync.updating():
                optimizer.step()
        else:
            sync.load(donor.ticket, timeout=60)
        moments.append(optimizer.state[model.weight]["exp_avg"].to_local())
    assert moments[1].is_cpu and torch.equal(*moments)
