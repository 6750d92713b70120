"""What test_two_by_two.py runs on two machines of two ranks. Each rank prints how each check went."""

import contextlib
import datetime
import faulthandler
import functools
import gc
import json
import os
import time
import traceback
import warnings
import weakref

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import _all_gather_base
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from tests.distributed import programs

EVERYBODY = 0, 1, 2, 3
PROGRAMS = 40
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


@functools.cache
def gloo(ranks):
    """Made by hand, since torch's functions would make ours."""
    if RANK not in ranks:
        return None
    store = dist.PrefixStore(name := f"reference {ranks}", dist.FileStore("references", -1))
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    group, kind = dist.ProcessGroup(store, ranks.index(RANK), len(ranks)), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, group.rank(), len(ranks), options))
    group._set_default_backend(kind)
    group._set_group_name(name)
    c10d._world.pg_map[group], c10d._world.pg_names[group] = ("gloo", store), name
    c10d._world.pg_backend_config[group] = "cpu:gloo"
    c10d._world.pg_group_ranks[group] = {rank: position for position, rank in enumerate(ranks)}
    return group


def summed(group):
    dist.all_reduce(total := torch.tensor([RANK]), group=group)
    return total.item()


@check
def random_programs_give_gloos_results():
    ours = {EVERYBODY: dist.group.WORLD} | {ranks: dist.new_group(ranks) for ranks in [(0, 2), (1, 2, 3), (0, 1, 3)]}
    theirs = {ranks: gloo(ranks) for ranks in ours}
    results = [
        (programs.run(seed, ours, is_reference=False), programs.run(seed, theirs, is_reference=True))
        for seed in range(PROGRAMS)
    ]
    differing = [seed for seed, pair in enumerate(results) if not all(map(torch.equal, *pair))]
    assert not differing, differing


@check
def a_large_broadcast_mends_every_rank_of_each_machine():
    for root in EVERYBODY:
        tensor, wanted = torch.arange(2, dtype=torch.int32).repeat(2, 400_000).unbind()
        tensor[RANK * 200_000] = wanted[root * 200_000] = -1
        dist.broadcast(tensor, root)
        assert torch.equal(tensor, wanted)


def train_unevenly(group, *, has_zero=False, **options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).double()
    model = DistributedDataParallel(network, process_group=group, find_unused_parameters=has_zero)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if has_zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, process_group=group, lr=0.1)
    torch.manual_seed(RANK)
    stopping = options.get("throw_on_early_termination")
    with contextlib.suppress(*[RuntimeError] * bool(stopping)), Join([model, optimizer][: 1 + has_zero], **options):
        for _ in range([3, 3, 1, 2][RANK]):
            model(torch.randn(4, 2, dtype=torch.float64)).pow(3).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


@check
def every_form_of_join_gives_gloos_weights():
    for options in [
        {},
        {"divide_by_initial_world_size": False},
        {"throw_on_early_termination": True},
        {"has_zero": True, "divide_by_initial_world_size": False},
    ]:
        torch.testing.assert_close(*(train_unevenly(group, **options) for group in (None, gloo(EVERYBODY))))


@check
def ddp_averages_sparse_gradients():
    table = nn.Embedding(6, 2, sparse=True)
    model = DistributedDataParallel(nn.Sequential(table, nn.Linear(2, 2)))
    for _ in range(3):  # DDP lays its buckets out anew after the first step
        model.zero_grad()
        model(torch.tensor([RANK, 4, 4])).sum().backward()
        row = model.module[1].weight.sum(0)
        assert table.weight.grad.is_sparse
        torch.testing.assert_close(table.weight.grad.to_dense(), torch.tensor([0.25] * 4 + [2, 0])[:, None] * row)


@check
def collectives_that_cpp_calls_reach_us():
    name, own, functional = dist.group.WORLD.group_name, torch.tensor([[RANK + 0.0] * 4]), torch.ops._c10d_functional
    whole = functional.all_gather_into_tensor_out(own, 4, name, out=torch.empty(4, 4))
    gc.collect()
    assert functional.wait_tensor(whole)[:, 0].tolist() == [0, 1, 2, 3]
    column = torch.ops._dtensor.shard_dim_alltoall(own + 10 * torch.arange(4), 0, 1, name)
    assert column.flatten().tolist() == [10 * RANK + rank for rank in EVERYBODY]
    assert functional.wait_tensor(functional.all_reduce(own, "max", name)).tolist() == [[3] * 4]


@check
def the_gradient_of_a_gather_is_scattered():
    own = torch.ones(2, requires_grad=True)
    (_all_gather_base(torch.empty(8), own) * torch.arange(8)).sum().backward()
    assert own.grad.tolist() == [8 * RANK, 8 * RANK + 4]


@check
def a_timeout_that_is_set_later_holds():
    group = dist.new_group()
    getattr(dist, "set_timeout", c10d._set_pg_timeout)(datetime.timedelta(seconds=0.1), group)
    if RANK == 0:
        try:
            dist.barrier(group)
            raise AssertionError("the barrier was passed alone")
        except RuntimeError as error:
            assert "timeout of 0.1 s" in str(error)


@check
def a_group_within_a_machine_is_the_scripts_and_any_other_is_ours():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))
    within = [mesh.get_group("within"), dist.new_subgroups(2)[0], dist.split_group(None, [[0, 1], [2, 3]])]
    within.append(dist.new_subgroups(2, backend=dist.get_backend())[0])
    across = [mesh.get_group("across"), dist.split_group(None, [[0, 2], [1, 3]])]
    assert [(dist.get_backend(group), summed(group)) for group in within] == [("gloo", RANK // 2 * 4 + 1)] * 4
    assert [(dist.get_backend(group), summed(group)) for group in across] == [("p2psync", RANK % 2 * 2 + 2)] * 2
    assert dist.get_backend() == dist.get_backend(dist.new_group()) == "p2psync"
    dist.monitored_barrier(within[0])
    assert c10d._get_process_group_store(within[0]).timeout.days == 1  # NCCL's ranks wait for each other there


@check
def a_group_is_split_by_its_own_members_alone():
    three = dist.new_group([1, 2, 3])
    if RANK and (part := dist.split_group(three, [[1, 2]])) not in (None, dist.GroupMember.NON_GROUP_MEMBER):
        assert dist.get_process_group_ranks(part) == [2, 3] and dist.get_backend(part) == "gloo" and summed(part) == 5
    else:
        assert RANK < 2


@check
def a_backend_that_cannot_run_here_is_replaced_by_ours():
    if not torch.cuda.is_available():
        group, _ = dist.new_subgroups(2, backend="nccl")
        assert dist.get_backend(group) == "p2psync" and summed(group) == RANK // 2 * 4 + 1


@check
def gloo_listens_on_loopback_whatever_the_script_sets():
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-card"
    assert summed(dist.new_subgroups(2)[0]) and os.environ["GLOO_SOCKET_IFNAME"] == "no-such-card"
    assert {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}


@check
def groups_within_a_machine_can_be_made_again_under_a_new_default_group():
    for _ in range(2):
        dist.destroy_process_group()
        dist.init_process_group()
        time.sleep(RANK % 2 / 10)  # the earlier rank would find the other's old address
        assert summed(dist.new_subgroups(2)[0]) == RANK // 2 * 4 + 1


@check
def a_group_within_a_machine_is_destroyed_while_its_thread_frees_a_tensor():
    weakref.finalize(tensor := torch.ones(1), time.sleep, 0.1)
    group, _ = dist.new_subgroups(2)
    time.sleep(RANK % 2 / 10)  # so that the other's call is still under way
    dist.all_reduce(tensor, group=group, async_op=True)
    del tensor, group, _
    dist.destroy_process_group()
    dist.init_process_group()


@check
def a_script_that_asks_for_p2psync_gets_it_everywhere():
    dist.destroy_process_group()
    dist.init_process_group("p2psync")
    group, _ = dist.new_subgroups(2)
    assert dist.get_backend(group) == "p2psync" and summed(group) == RANK // 2 * 4 + 1


def drift_on_one_machine_while_the_other_waits():
    group, _ = dist.new_subgroups(2, backend="gloo")
    dist.barrier()
    if RANK < 2:
        model = DistributedDataParallel(nn.Linear(20, 20), process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01 * (RANK + 1))
        for _ in range(3):
            model(torch.randn(4, 20)).square().sum().backward()
            optimizer.step()
    if RANK == 2:
        summed(group)
    time.sleep(600)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(400, exit=True)  # a hang then shows where each rank is
    warnings.simplefilter("ignore", FutureWarning)
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    for function in CHECKS:
        try:
            outcome = function()
        except AssertionError:
            outcome = traceback.format_exc()
        os.write(1, (json.dumps({"check": function.__name__, "failure": outcome}) + "\n").encode())
        dist.barrier()
    drift_on_one_machine_while_the_other_waits()
