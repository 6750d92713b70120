"""A large broadcast moves only what the receivers lack, and is exact."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn

import p2psync
from p2psync._collectives.job.exchange import COMPARED_BYTES
from tests.distributed.ranks import World
from tests.support import MIB, assert_same, noise, wait_until


@pytest.fixture(scope="module")
def world():
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(p2psync.Node(listen="127.0.0.1:0", compression="off")) for _ in range(3)]
        yield stack.enter_context(contextlib.closing(World(nodes)))


def traffic(world, rank, other):
    return world.jobs[rank]._members.places[other].channel.traffic


def moved(world, work):
    """The bytes between the first machine and each other one, in both directions."""

    def count():
        return [traffic(world, 0, other).received + traffic(world, other, 0).received for other in (1, 2)]

    before = count()
    world.each(work)
    return [after - earlier for after, earlier in zip(count(), before, strict=True)]


def test_a_lora_model_starts_under_ddp_without_its_base(world):
    base = [nn.Linear(1024, 1024).requires_grad_(False) for _ in range(8)]
    models = [
        nn.ModuleList(part for layer in copy.deepcopy(base) for part in (layer, nn.Linear(1024, 2))) for _ in range(3)
    ]
    wanted = copy.deepcopy(models[0].state_dict())
    sizes = moved(world, lambda group, rank: nn.parallel.DistributedDataParallel(models[rank], process_group=group))
    for model in models:
        assert_same(model.state_dict(), wanted)
    assert max(sizes) < 0.01 * sum(layer.weight.nbytes for layer in base)


def test_each_machine_gets_what_it_lacks(world):
    tensors = [noise(4), noise(4), noise(4, seed=1)]
    tensors[1][-1] += 1
    alike, unlike = moved(world, lambda group, rank: group.broadcast(tensors[rank], root=0).wait())
    for tensor in tensors:
        assert_same(tensor, noise(4))
    assert alike < 0.05 * 4 * MIB and 4 * MIB < unlike < 1.5 * 4 * MIB  # a lane that lags has its piece sent again


def test_any_difference_is_mended(world):
    rng = random.Random(0)
    for _ in range(12):
        size, root = COMPARED_BYTES + rng.choice([1, 16, 8192, rng.randrange(2 * MIB)]), rng.randrange(3)
        tensors = [noise(3).view(torch.uint8)[:size].clone() for _ in range(3)]
        for tensor in tensors:
            for at in rng.choices([0, size - 1, *rng.sample(range(size), 400)], k=rng.choice([0, 1, 5, 400])):
                tensor[at] += 1
            tensor[-1] = rng.randrange(2)
        wanted = tensors[root].clone()
        world.each(lambda group, rank: group.broadcast(tensors[rank], root=root).wait())  # noqa: B023
        for tensor in tensors:
            assert_same(tensor, wanted)


def test_a_strided_tensor_is_compared_by_its_values(world):
    tensors = [noise(2).view(512, -1).clone() for _ in range(3)]
    tensors[1] = tensors[1].t().contiguous().t()
    tensors[1][5, 5] += 1
    assert max(moved(world, lambda group, rank: group.broadcast(tensors[rank], root=0).wait())) < MIB // 20
    assert_same(tensors[1].contiguous(), tensors[0])


def test_a_small_broadcast_sets_off_before_its_receivers_have_called(world):
    tensors, before = [noise(1, seed) for seed in range(3)], traffic(world, 1, 0).received
    works = [world.groups[0].broadcast(tensors[0], root=0)]
    wait_until(lambda: traffic(world, 1, 0).received - before > MIB)
    works += [world.groups[rank].broadcast(tensors[rank], root=0) for rank in (1, 2)]
    for work, tensor in zip(works, tensors, strict=True):
        work.wait()
        assert_same(tensor, noise(1))


@pytest.mark.parametrize("size", [100, 2 * MIB + 64, 5 * MIB])
def test_tensors_of_different_sizes_are_named_as_out_of_step(make_world, size):
    tensors = [torch.zeros(each, dtype=torch.uint8) for each in (2 * MIB + 1, size)]
    for error in make_world(2).attempt(lambda group, rank: group.broadcast(tensors[rank], root=0).wait()):
        assert "out of step" in str(error)
