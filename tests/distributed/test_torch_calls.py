"""Whatever torch asks of a process group works, or fails at once by name."""

import contextlib
import datetime
import gc
import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed import distributed_c10d as c10d

import p2psync
import p2psync.distributed
from p2psync.distributed import _local
from tests.distributed.ranks import World, options
from tests.support import assert_same, wait_until

MOMENT = datetime.timedelta(seconds=0.1)


@pytest.fixture(scope="module")
def world():
    with contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(p2psync.Node(listen="127.0.0.1:0")) for _ in range(3)]
        yield stack.enter_context(contextlib.closing(World(nodes)))


@pytest.fixture
def start_alone(make_node, stack):
    def start():
        p2psync.distributed.init_process_group(make_node(), world_size=1)
        stack.callback(dist.destroy_process_group)
        return dist.group.WORLD

    return start


def test_no_method_is_left_to_the_backends_that_a_python_group_lacks(world):
    group, theirs = world.groups[0], vars(dist.ProcessGroup)
    left = {
        name
        for name, value in theirs.items()
        if (inspect.isroutine(value) or isinstance(value, property)) and inspect.getattr_static(group, name) is value
    }
    harmless = {"rank", "size", "boxed", "unbox", "bound_device_id", "_id", "_pybind11_conduit_v1_"}
    assert {name for name in left - harmless if not name.startswith("__")} == set()
    with pytest.raises(NotImplementedError, match="no ProcessGroup._register_on_completion_hook"):
        group._register_on_completion_hook(print)
    with pytest.raises(AttributeError, match="no Backend.mem_allocator"):
        _ = group._get_backend(torch.device("cpu")).mem_allocator


def test_a_method_that_a_later_torch_adds_is_refused_by_name(world, monkeypatch):
    monkeypatch.setattr(dist.ProcessGroup, "teleport", lambda group: None, raising=False)
    with pytest.raises(NotImplementedError, match="no ProcessGroup.teleport"):
        type("Later", (type(world.groups[0]),), {}).teleport(world.groups[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda cpp, group, out, x: cpp._allgather_base(group, out, x),
        lambda cpp, group, out, x: cpp.alltoall(group, [out], [x]),
        lambda cpp, group, out, x: cpp.alltoall_base(group, out, x, [2], [2]),
        lambda cpp, group, out, x: cpp.gather(group, [[out]], [x]),
        lambda cpp, group, out, x: cpp.scatter(group, [out], [[x]]),
        lambda cpp, group, out, x: cpp.allgather_coalesced(group, [[out]], [x]),
        lambda cpp, group, out, x: cpp.allreduce(group, [out.copy_(x)]),
    ],
)
def test_a_collective_that_cpp_calls_is_ours(start_alone, call):
    work = call(dist.ProcessGroup, start_alone(), out := torch.zeros(2), torch.tensor([1.0, 2]))
    gc.collect()
    assert work.wait() and out.tolist() == [1, 2]


def test_a_reduction_that_cpp_does_not_forward_keeps_its_operation(start_alone):
    opts = options(dist.ReduceScatterOptions, reduceOp=ReduceOp.BXOR)
    with pytest.raises(Exception, match="Python cannot read" if torch.__version__ < "2.7" else "cannot apply BXOR"):
        dist.ProcessGroup._reduce_scatter_base(start_alone(), torch.zeros(2), torch.ones(2), opts)


def test_a_gather_into_one_tensor(world):
    def gather(group, rank):
        whole = torch.zeros(3, 2) if rank == 1 else torch.zeros(0)
        group.gather_single(whole, torch.full([2], rank + 1.0), options(dist.GatherOptions, rootRank=1)).wait()
        return whole.tolist()

    assert world.each(gather) == [[], [[1, 1], [2, 2], [3, 3]], []]


def test_a_timeout_can_be_set_and_lengthened_for_a_while(world):
    group, _ = world.new_group([0, 1])
    group.set_timeout(MOMENT)
    group._add_ephemeral_timeout(MOMENT)
    with pytest.raises(RuntimeError, match="timeout of 0.2 s"):
        group.barrier().wait()
    wait_until(lambda: not group._extra_seconds)
    with pytest.raises(RuntimeError, match="timeout of 0.1 s"):
        group.barrier().wait()


def test_a_timeout_of_zero_does_not_wait(world):
    with pytest.raises(RuntimeError, match="timeout of 0 s"):
        world.new_group([0, 1])[0].monitored_barrier(datetime.timedelta(0))


def test_an_abort_ends_the_calls_that_wait(make_world):
    group = make_world(2).groups[0]
    work = group.barrier()
    group.abort()
    for call in (work.wait, group.barrier):
        with pytest.raises(RuntimeError, match="aborted"):
            call()


@pytest.mark.parametrize(
    ("dtype", "sparse_dim", "op"),
    [(torch.float32, 1, ReduceOp.SUM), (torch.bfloat16, 2, ReduceOp.AVG), (torch.int64, 3, ReduceOp.SUM)],
)
def test_sparse_tensors_are_reduced_like_dense_ones(world, dtype, sparse_dim, op):
    def reduce(group, rank):
        numbers = torch.Generator().manual_seed(rank)
        dense = (torch.randn(9, 4, 2, generator=numbers) * 9).to(dtype)
        dense[torch.rand(9, generator=numbers) >= rank / 3] = 0  # rank 0 has no entry at all
        half = dense.to_sparse(sparse_dim)
        twice = torch.cat([half.indices()] * 2, 1), torch.cat([half.values()] * 2), half.shape
        sparse = torch.sparse_coo_tensor(*twice, check_invariants=True)
        for tensor in (sparse, dense.mul_(2)):
            group.allreduce([tensor], options(reduceOp=op)).wait()
        assert dense.any() and sparse.sparse_dim() == sparse_dim and torch.equal(sparse.to_dense(), dense)
        return [sparse.indices(), sparse.values()]

    first, *others = world.each(reduce)
    assert_same(others, [first] * 2)


def test_sparse_tensors_of_different_shapes_are_refused_on_every_rank(world):
    for error in world.attempt(lambda group, rank: group.allreduce(torch.ones(2 + rank).to_sparse())):
        assert "rank 0 has the shape [2]" in str(error) and "the shape [3]" in str(error)
    world.each(lambda group, rank: group.barrier().wait())


def test_a_collective_in_a_cuda_graph_is_refused_and_the_job_goes_on(fake_driver, make_world, monkeypatch):
    group, tensor = make_world(1).groups[0], torch.ones(2).to("cuda:1")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="all_reduce cannot be captured in a CUDA"):
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: torch.cuda.current_device() == 1)
        group.allreduce(tensor)
    assert group.allreduce(tensor).wait()


def test_a_future_is_completed_with_its_tensors_device_selected(fake_driver, make_world):
    first, second = make_world(2).groups
    device = first.allreduce(torch.ones(2).to("cuda:1")).get_future().then(lambda _: torch.cuda.current_device())
    assert second.allreduce(torch.ones(2)).wait() and device.wait() == 1


def test_the_default_device_is_that_of_the_backend_that_was_asked_for(fake_driver, start_alone):
    start_alone()
    asked = [None, "nccl", "gloo", "cpu:gloo,cuda:nccl"]
    devices = [c10d._get_pg_default_device(dist.new_group(backend=backend)).type for backend in asked]
    assert devices == ["cuda", "cuda", "cpu", "cpu"] and c10d._get_pg_default_device().type == "cuda"
    assert c10d._get_object_coll_device() == "cpu"


@pytest.mark.parametrize(
    ("asked", "with_gpu", "without"),
    [
        ("nccl", "nccl", None),
        ("undefined", "cpu:gloo,cuda:nccl", "gloo"),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", "cpu:gloo"),
        ("mpi", None, None),
        ("p2psync", None, None),
    ],
)
def test_which_backend_a_group_within_a_machine_gets(monkeypatch, asked, with_gpu, without):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    for has_gpu, backend in [(True, with_gpu), (False, without)]:
        monkeypatch.setattr(torch.cuda, "is_available", lambda has_gpu=has_gpu: has_gpu)
        assert _local.backend_for(asked) == backend
