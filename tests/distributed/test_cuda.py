"""CUDA tensors, on the fake driver and on a real GPU."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from tests.distributed.launching import Launcher
from tests.distributed.ranks import options
from tests.staging.fixtures import fall_behind, last_gpu

SIZE = 1 << 20


def test_a_collective_sees_the_work_queued_on_the_callers_stream_and_every_stream_sees_its_result(cuda, make_world):
    world, given = make_world(2), [torch.randn(SIZE) for _ in range(2)]
    sources = [tensor.to(cuda) for tensor in given]
    tensors = [torch.zeros(SIZE).to(cuda) for _ in given]
    for tensor in (*sources, *tensors):
        tensor.cpu()  # so that they are there before another stream reads them
    works = []
    for group, source, tensor in zip(world.groups, sources, tensors, strict=True):
        with torch.cuda.stream(torch.cuda.Stream(cuda)):
            fall_behind()
            works.append(group.allreduce(tensor.copy_(source)))
    for work, tensor in zip(works, tensors, strict=True):
        work.wait()
        assert torch.equal(tensor.cpu(), given[0] + given[1])
    assert all(rank.seat.stager.pinned_bytes >= 2 * given[0].nbytes for rank in world.ranks)


def test_strided_small_and_host_tensors_mix_with_device_tensors(cuda, make_world):
    first, second = make_world(2).groups
    matrix, on_host = torch.arange(6.0).reshape(2, 3).to(cuda), torch.ones(2)
    for work in [first.allreduce(matrix[:, 1]), second.allreduce(on_host)]:
        work.wait()
    assert matrix.cpu().tolist() == [[0, 2, 2], [3, 5, 5]] and on_host.tolist() == [2, 5]
    wholes = [torch.zeros(4, dtype=torch.bfloat16).to(cuda) for _ in range(2)]
    parts = [torch.full([2], number, dtype=torch.bfloat16).to(cuda) for number in (1, 2)]
    for work in [group.all_gather_single(*pair) for group, *pair in zip((first, second), wholes, parts, strict=True)]:
        work.wait()
    assert [whole.cpu().tolist() for whole in wholes] == [[1, 1, 2, 2]] * 2


def test_each_rank_may_have_another_device(cuda, make_world):
    tensors = [torch.full([SIZE], 1.0).to(cuda), torch.full([SIZE], 2.0).to(last_gpu())]
    works = [group.allreduce(tensor) for group, tensor in zip(make_world(2).groups, tensors, strict=True)]
    for work, tensor in zip(works, tensors, strict=True):
        (result,) = work.get_future().wait()
        assert result.device == tensor.device and torch.equal(result.cpu(), torch.full([SIZE], 3.0))


TRAINING = """
import sys, torch, torch.distributed as dist
from tests.staging import fixtures

if sys.argv[1] == "fake":
    fixtures.simulate()
torch.cuda.set_device(device := fixtures.last_gpu())
dist.init_process_group("gloo")
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(500, 400).to(device))
optimizer = torch.optim.SGD([weight], lr=0.1, foreach=False)
torch.manual_seed(1 + dist.get_rank())
for step in range(12):
    weight.grad = torch.randn(500, 400).to(device)
    dist.all_reduce(weight.grad, async_op=True).get_future().wait()
    if step == 6 and dist.get_rank() == 1 and sys.argv[2] == "disturbed":
        weight.detach().copy_(torch.randn(500, 400))
    optimizer.step()
assert device.index == 0 or not torch._C._cuda_hasPrimaryContext(0)
print("sum", weight.detach().sum().item())
dist.destroy_process_group()
"""


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["fake", pytest.param("real", marks=pytest.mark.gpu)])
def test_launched_ranks_train_on_the_last_gpu_alone_and_are_checked_for_drift(request, tmp_path, kind):
    if kind == "real":
        request.getfixturevalue("real_gpu")
    (tmp_path / "train.py").write_text(TRAINING)

    def run(how, status):
        with contextlib.closing(Launcher(tmp_path, "--nproc-per-node", 2, "train.py", kind, how)) as launcher:
            return launcher.finish(status)

    alike = run("alike", 0)
    first, second = (line.rpartition("sum")[2] for line in alike.out.splitlines() if "sum " in line)
    assert first == second and "no longer checked" not in alike.err
    assert "moved differently" in run("disturbed", 1).err


@pytest.mark.gpu
def test_a_callbacks_kernels_are_ordered_before_those_of_the_stream_that_waits(real_gpu, make_world):
    def halve(future):
        fall_behind()
        return future.value()[0].div_(2)

    world = make_world(2)
    opts = options(reduceOp=dist._make_nccl_premul_sum(torch.tensor([3.0], device=real_gpu)))
    futures = [
        group.allreduce(torch.ones(SIZE, device=real_gpu), opts).get_future().then(halve) for group in world.groups
    ]
    with torch.cuda.stream(torch.cuda.Stream(real_gpu)):
        assert all(bool((future.wait() == 3).all()) for future in futures)
