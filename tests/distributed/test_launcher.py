"""`p2psync run`, with real processes and scripts that know nothing of it."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.distributed.launching import Launcher
from tests.support import wait_until

PRELUDE = """
import json, os, signal, subprocess, sys, time
import torch, torch.distributed as dist
rank = int(os.environ["RANK"])
def report(**facts):
    os.write(1, (json.dumps({"rank": rank, **facts}) + "\\n").encode())
"""


@pytest.fixture
def launch(tmp_path, stack):
    return lambda *arguments: stack.enter_context(contextlib.closing(Launcher(tmp_path, *arguments)))


def reports(*launchers):
    lines = [json.loads(line) for launcher in launchers for line in launcher.out.splitlines() if line.startswith("{")]
    return sorted(lines, key=lambda line: line["rank"])


def are_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


def test_a_script_for_nccl_runs_on_machines_with_different_numbers_of_ranks(tmp_path, launch):
    (tmp_path / "helper.py").write_text("")
    (tmp_path / "train.py").write_text(
        PRELUDE
        + """
import helper, psutil
dist.init_process_group("nccl")
dist.all_reduce(large := torch.full([1 << 20], rank + 1.0))
dist.all_gather_object(names := [None] * 3, f"r{rank}")
pair = dist.new_group([1, 2], backend="gloo")
dist.reduce_scatter_tensor(part := torch.zeros(1), torch.tensor([1.0, 2, 3]) * (rank + 1))
if rank:
    dist.all_reduce(part, group=pair)
    dist.send(torch.tensor([rank]), 0)
sources = [dist.recv(torch.tensor([0])) for _ in range(2 * (rank == 0))]
dist.all_reduce(mean := torch.tensor(40_000, dtype=torch.float16), dist.ReduceOp.AVG)
assert mean == 40_000
clone = dist.new_group()
try:
    dist.all_reduce(mean, group=clone) if rank else dist.barrier()
    sys.exit("a deadlock ended well")
except RuntimeError as error:
    assert "rank 0 waits in barrier() for rank" in str(error) and "in all_reduce(float16[1], op=SUM)" in str(error)
fresh = dist.new_group()
dist.monitored_barrier(fresh)
del pair  # it is gloo's, which listens on loopback
dist.destroy_process_group()
dist.init_process_group(init_method="tcp://127.0.0.1:1", rank=rank, world_size=3)
dist.barrier()
processes = psutil.Process(), psutil.Process().parent()
store = "127.0.0.1", int(os.environ["MASTER_PORT"])
ports = [{c.laddr for c in process.net_connections("inet") if c.status == "LISTEN"} for process in processes]
ports[1].remove(store)
ports[1].discard(("::1", store[1]))
ports = list(map(len, ports))
dist.TCPStore(os.environ["MASTER_ADDR"], store[1]).add("here", 1)
dist.barrier()
assert dist.TCPStore(*store).get("here") == b"3"
place = [os.environ[name] for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE")]
report(total=large.unique().tolist(), names=names, part=part.item(), sources=sorted(sources),
       ports=ports, place=place, argv=sys.argv[1:], name=__name__)
"""
    )
    first = launch("--nnodes", 2, "train.py", "--lr", "5e-6", "--help")
    second = launch("--join", first.ticket, "--nproc_per_node=2", "-m", "train", "--lr", "5e-6", "--help")
    same = {
        "total": [6],
        "names": ["r0", "r1", "r2"],
        "ports": [0, 1],
        "argv": ["--lr", "5e-6", "--help"],
        "name": "__main__",
    }
    assert reports(first.finish(), second.finish()) == [
        {"rank": 0, "part": 6, "sources": [1, 2], "place": ["0", "1", "0", "3"], **same},
        {"rank": 1, "part": 30, "sources": [], "place": ["0", "2", "1", "3"], **same},
        {"rank": 2, "part": 30, "sources": [], "place": ["1", "2", "1", "3"], **same},
    ]
    assert [it.err.count("disks are separate") for it in (first, second)] == [1, 1]
    assert "Waiting for 1 more of 2 machines" in first.err and "joined with 2 ranks, by the direct path" in first.err
    assert "Starting ranks 1, 2 of 3" in second.err and first.ticket not in first.err + second.err


LATE_SAVER = """
import atexit, dataclasses, multiprocessing, os, pathlib, pickle, subprocess, sys, threading
assert not {"torch", "main", "time"} & set(globals()) and os.path.isabs(__file__)

@dataclasses.dataclass
class Config:
    lr: float = 0.1

def save(name, config):
    pathlib.Path(name).write_bytes(pickle.dumps(config))

def save_later():
    threading.main_thread().join()
    save("thread", Config())
    (child := multiprocessing.get_context("spawn").Process(target=save, args=["spawned", Config()])).start()
    child.join()

if __name__ == "__main__":
    assert Config.__annotations__ == {"lr": float}
    threading.Thread(target=save_later).start()
    atexit.register(save, "atexit", Config())
    subprocess.Popen("read go < gate; cp atexit copied", shell=True)
"""


@pytest.mark.parametrize(
    "command", [["train.py"], pytest.param(["-m", "train"], marks=pytest.mark.heavy)], ids=" ".join
)
def test_what_saves_after_the_scripts_last_line_succeeds(tmp_path, launch, command):
    (tmp_path / "train.py").write_text(LATE_SAVER)
    os.mkfifo(tmp_path / "gate")
    with open(tmp_path / "gate", "r+b", buffering=0) as gate:
        launcher = launch(*command).finish()
        gate.write(b"go\n")
        wait_until((tmp_path / "copied").exists)
    assert "Traceback" not in launcher.err
    assert all(b"Config" in (tmp_path / name).read_bytes() for name in ("thread", "spawned", "atexit"))


@pytest.mark.heavy
def test_a_folder_runs_as_under_python(tmp_path, launch):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "helper.py").write_text("")
    (tmp_path / "app" / "__main__.py").write_text("import helper, sys; print(__name__, sys.argv)")
    assert launch("app", "--fast").finish().out == "__main__ ['app', '--fast']\n"


@pytest.mark.heavy
def test_a_failed_rank_is_named_everywhere_and_all_restart_until_no_restart_is_left(tmp_path, launch):
    (tmp_path / "train.py").write_text(
        PRELUDE
        + """
dist.init_process_group()
report(attempt=os.environ["TORCHELASTIC_RESTART_COUNT"], pids=[os.getpid(), subprocess.Popen(["sleep", "600"]).pid])
dist.barrier()
if rank == 1:
    sys.exit(7)
time.sleep(600) if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" else dist.barrier()
"""
    )
    first = launch("--nnodes", 2, "--max-restarts", 1, "train.py")
    second = launch("--join", first.ticket, "train.py")
    told = reports(first.finish(7), second.finish(7))
    assert [line["attempt"] for line in told] == ["0", "1", "0", "1"]
    for launcher in (first, second):
        assert launcher.err.count("p2psync: error: rank 1 on machine 1") == 2 and "exited with status 7" in launcher.err
    wait_until(lambda: are_gone(pid for line in told for pid in line["pids"]))


@pytest.mark.heavy
def test_a_signal_reaches_the_ranks_which_can_still_use_the_group(tmp_path, launch):
    (tmp_path / "train.py").write_text(
        PRELUDE
        + """
dist.init_process_group()
got = []
for number in (signal.SIGUSR1, signal.SIGTERM):
    signal.signal(number, lambda number, _: got.append(number))
report()
while not got: time.sleep(0.01)
report()
while len(got) < 2: time.sleep(0.01)
dist.barrier()
report(got=got)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
os.kill(os.getpid(), signal.SIGTERM)
"""
    )
    launcher = launch("--nproc-per-node", 2, "train.py")
    for count, number in [(2, signal.SIGUSR1), (4, signal.SIGTERM)]:
        launcher.wait_for("\n", count)
        launcher.process.send_signal(number)
    assert launcher.finish(128 + signal.SIGTERM).out.count(f"[{signal.SIGUSR1:d}, {signal.SIGTERM:d}]") == 2


HOLDING_THE_GIL = """
import ctypes, subprocess
report(pid=os.getpid())
report(pid=subprocess.Popen(["sleep", "600"]).pid)
ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.heavy
def test_a_killed_launcher_takes_its_ranks_along_and_is_named_by_the_other(tmp_path, launch):
    (tmp_path / "train.py").write_text(PRELUDE + HOLDING_THE_GIL)
    first = launch("--nnodes", 2, "--stall-timeout", 5, "train.py")
    second = launch("--join", first.ticket, "train.py")
    for launcher in (first, second):
        launcher.wait_for("pid", 2)
    second.close()
    assert "rank 1) has not answered for 5 s" in first.finish(1).err
    wait_until(lambda: are_gone(line["pid"] for line in reports(first, second)))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent.py"], "no file"),
        (["python3", "train.py"], "Leave `python3` out"),
        (["--master_addr", "127.0.0.1", "--rdzv-id=1", "train.py"], "--join TICKET"),
        (["--nnodes", "4:1", "train.py"], "such as 2:8"),
        (["--nnodes", "1:4", "train.py"], "give --share"),
        (["--standalone", "--nnodes", "2", "train.py"], "this machine alone"),
        (["--node-rank", "1", "train.py"], "--join"),
        (["--join", "nonsense!", "train.py"], "neither a ticket"),
    ],
)
def test_a_command_that_cannot_work_says_why(tmp_path, launch, arguments, complaint):
    (tmp_path / "train.py").write_text("")
    launcher = launch(*arguments)
    assert launcher.process.wait() in (1, 2) and complaint in launcher.err and "Traceback" not in launcher.err


def test_installing_p2psync_changes_nothing_for_torch():
    code = "import importlib.metadata as m; print([e.group for e in m.distribution('p2psync').entry_points])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['console_scripts']"
