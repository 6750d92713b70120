"""CUDA tensors, on the fake driver and on a real GPU."""

import pytest
import torch
import torch.distributed as dist

from tests.distributed.ranks import options
from tests.staging.fixtures import fall_behind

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
