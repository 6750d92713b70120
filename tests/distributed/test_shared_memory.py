"""The memory that a rank shares with its launcher."""

import contextlib
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import p2psync
from p2psync._staging import Stager
from p2psync.distributed._group import ProcessGroup
from p2psync.distributed._launcher.arena import Arena
from p2psync.distributed._launcher.client import RemoteClient
from p2psync.distributed._launcher.server import RankServer
from p2psync.distributed._rank import Rank
from tests.distributed.launching import ROOT
from tests.support import wait_until

CPU = torch.device("cpu")


def segments_of_this_process():
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return {int(row[1]) for row in rows if int(row[4]) == os.getpid()}


def test_blocks_never_overlap_and_the_memory_follows_their_use():
    shared, live, rng, peak = {}, [], random.Random(0), 0
    arena = Arena(Stager(), shared.__setitem__, shared.pop)
    for _ in range(2000):
        if len(live) < 20:
            live.append(new := arena.allocate(size := int(2 ** rng.uniform(0, 22)), CPU))
            assert size <= new.size <= len(new.segment.memory) - new.offset
            for old in live[:-1]:
                assert old.segment is not new.segment or not -old.size < old.offset - new.offset < new.size
        if rng.random() < 0.9:
            arena.release(live.pop(rng.randrange(len(live))), is_sound=True)
        peak = max(peak, sum(block.size for block in live))
        assert sum(shared.values()) <= 3 * peak + (2 << 20)
    while live:
        arena.release(live.pop(), is_sound=True)
    ids, new, old = set(shared), None, None
    assert ids <= segments_of_this_process()
    arena.trim(0)
    assert not shared and not ids & segments_of_this_process()


def test_a_block_that_the_launcher_may_still_write_to_is_not_used_again():
    arena = Arena(Stager(), lambda *_: None, lambda _: None)
    arena.release(first := arena.allocate(100, CPU), is_sound=True)
    assert arena.allocate(100, CPU) == first
    arena.release(first, is_sound=False)
    assert arena.allocate(100, CPU) != first


def test_a_call_that_cannot_have_its_memory_says_what_to_raise():
    with pytest.raises(p2psync.LimitExceededError, match="no shared memory is left.*ulimit -v"):
        Arena(Stager(), pytest.fail, pytest.fail).allocate(1 << 60, CPU)


def test_it_is_pinned_for_a_rank_on_a_gpu_until_it_is_given_back(cuda, make_world, stack):
    world, given = make_world(2), torch.randn(4 << 20)
    server = stack.enter_context(contextlib.closing(RankServer(world.jobs[0])))
    server.open({os.getpid(): 0})
    rank = stack.enter_context(contextlib.closing(Rank(client := RemoteClient(server.address, lambda: None))))
    stack.callback(client.stager.close)
    groups = ProcessGroup(rank, range(2), client.store, None), world.groups[1]

    def doubled(tensor):
        for work in [group.allreduce(each) for group, each in zip(groups, (tensor, tensor.cpu().clone()), strict=True)]:
            work.wait()
        return tensor.cpu()

    assert torch.equal(doubled(given.clone()), 2 * given) and client.stager.pinned_bytes == 0
    assert torch.equal(doubled(given.to(cuda)), 2 * given)
    pinned, segments = client.stager.pinned_bytes, segments_of_this_process()
    client._arena.trim(0)
    assert pinned - client.stager.pinned_bytes >= 2 * given.nbytes
    wait_until(lambda: segments_of_this_process() < segments)


def test_a_job_runs_under_limits_on_addresses_and_on_file_sizes(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group()\n"
        "dist.all_reduce(tensor := torch.ones(4 << 20))\n"
        "print(int(tensor.sum()))"
    )
    # 12 GB, and less than a megabyte. Each of malloc's arenas takes addresses, and their number goes by the cores.
    command = 'ulimit -v 12000000 && ulimit -f 1000 && exec "$0" -m p2psync run train.py'
    variables = os.environ | {"PYTHONPATH": str(ROOT), "MALLOC_ARENA_MAX": "2", "OMP_NUM_THREADS": "1"}
    assert subprocess.check_output(["sh", "-c", command, sys.executable], cwd=tmp_path, env=variables) == b"4194304\n"
