"""`dcp.async_save` with its background process, between machines that gloo could not connect."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.distributed.launching import ROOT, Launcher

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(
        not hasattr(dcp.state_dict_saver, "AsyncCheckpointerType"), reason="this torch saves only on a thread"
    ),
]

SCRIPT = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
if __name__ == "__main__":
    if sys.argv[1:]:
        import p2psync, p2psync.distributed
        if sys.argv[1] == "first":
            print((node := p2psync.Node(listen=":7000", announce=sys.argv[2])).ticket, flush=True)
            p2psync.distributed.init_process_group(node, world_size=2)
        else:
            p2psync.distributed.init_process_group(p2psync.Node(listen=None), join=input())
    else:
        dist.init_process_group("gloo")
    kind, rank = dcp.state_dict_saver.AsyncCheckpointerType.PROCESS, dist.get_rank()
    for step in range(2):
        state = {f"w{rank}": torch.full([3], 10 * step + rank)}
        saving = dcp.async_save(state, checkpoint_id=f"step{step}", async_checkpointer_type=kind)
        if step:  # the first save starts the process with collectives of torch's own, on the script's group
            dist.all_reduce(total := torch.ones(1))
            assert total == 2
        if not step:
            saving.result()
    dist.destroy_process_group()  # the last save is still under way
"""
DYING = """
import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
if __name__ == "__main__":
    dist.init_process_group("gloo")
    kind = dcp.state_dict_saver.AsyncCheckpointerType.PROCESS
    error = dcp.async_save({"w": torch.ones(1)}, checkpoint_id="saved", async_checkpointer_type=kind).exception()
    dist.all_reduce(total := torch.ones(1))
    print(int(total), error)
elif os.environ["RANK"] == "1":
    os._exit(9)
"""


def test_when_one_ranks_process_dies_the_others_save_fails_at_once_and_the_job_goes_on(tmp_path, stack):
    (tmp_path / "train.py").write_text(DYING)
    first = stack.enter_context(contextlib.closing(Launcher(tmp_path, "--nnodes", 2, "train.py")))
    second = stack.enter_context(contextlib.closing(Launcher(tmp_path, "--join", first.ticket, "train.py")))
    assert "2 the background process of async_save has ended on rank 1" in first.finish().out
    assert "2 Checkpoint background process is dead" in second.finish().out


@pytest.mark.lab
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("is_launched", [True, False], ids=["p2psync run", "no launcher, and DCP_USE_PREFIX_STORE"])
def test_every_ranks_state_is_saved_while_training_goes_on(internet, tmp_path, stack, is_launched):
    (tmp_path / "train.py").write_text(SCRIPT)
    container, home = internet.site("symmetric", ports={41234: 7000}), internet.site("symmetric")
    public = f"{container.public_ip}:41234"
    if is_launched:
        first = Launcher(tmp_path, "--nnodes", 2, "--listen", ":7000", "--announce", public, "train.py", site=container)
        stack.callback(first.close)
        with contextlib.closing(Launcher(tmp_path, "--join", first.ticket, "train.py", site=home)) as second:
            # The lab has no DNS, so torch would complain of any name that it looked up.
            assert "[c10d]" not in first.finish().err + second.finish().err
    else:
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT), "DCP_USE_PREFIX_STORE": "1"}}
        first = container.spawn(sys.executable, "train.py", "first", public, stdout=subprocess.PIPE, **options)
        with first.stdout:
            second = home.spawn(sys.executable, "train.py", "second", stdin=first.stdout, **options)
            assert (first.wait(), second.wait()) == (0, 0)
    for step in range(2):
        state = {f"w{rank}": torch.zeros(3, dtype=torch.int64) for rank in range(2)}
        dcp.load(state, checkpoint_id=tmp_path / f"step{step}", no_dist=True)
        assert [tensor.tolist() for tensor in state.values()] == [[10 * step] * 3, [10 * step + 1] * 3]
