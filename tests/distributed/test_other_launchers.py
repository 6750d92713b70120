"""torchrun, Accelerate and deepspeed are refused under `p2psync run`. An Accelerate config file carries over."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from p2psync.distributed._launcher import nested
from tests.distributed.launching import ROOT, Launcher

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]


@pytest.mark.parametrize(
    ("command", "name", "instead"),
    [
        ("torchrun --nproc_per_node 4 train.py", "torchrun", "4 train.py ("),
        (
            "'/opt/my env/bin/torchrun' --nproc-per-node=gpu -m pkg.train --token hf_x",
            "torchrun",
            "gpu -m pkg.train ARG",
        ),
        ("-m torch.distributed.launch train.py", "torchrun", "auto train.py"),
        ("/site/torch/distributed/run.py train.py", "torchrun", "auto train.py"),
        (".venv/bin/accelerate launch --config_file c.yaml train.py", "accelerate launch", "auto train.py"),
        ("-m accelerate.commands.launch train.py", "accelerate launch", "auto train.py"),
        ("-m accelerate.commands.accelerate_cli launch", "accelerate launch", "auto SCRIPT"),
        ("accelerate-launch --num_processes 2 train.py", "accelerate launch", "2 train.py"),
        ("accelerate launch --num_processes 8 --num_machines 2 train.py", "accelerate launch", "auto train.py"),
        ("python -u -m torch.distributed.run train.py", "torchrun", "auto train.py"),
        ("/bin/deepspeed --num_gpus=2 train.py --num_gpus 9", "deepspeed", "2 train.py ARGUMENTS"),
        ("-m deepspeed.launcher.runner train.py", "deepspeed", "auto train.py"),
    ],
)
def test_a_launcher_is_known_however_it_is_spelt(command, name, instead):
    refusal = nested.in_command(shlex.split(command))
    assert f"`{name}` is a launcher" in refusal and f"p2psync run --nproc-per-node {instead}" in refusal
    assert "hf_x" not in refusal


@pytest.mark.parametrize(
    "command", ["train.py deepspeed", "train.py ./ds", "deepspeed.py", "ds/train.py", "-m my.ds", "accelerate env"]
)
def test_a_script_with_a_like_name_is_not_refused(command):
    assert nested.in_command(command.split()) is None


def test_a_shell_script_is_refused_with_the_command_for_the_launcher_in_it(tmp_path):
    (script := tmp_path / "go").write_text(
        "#!/usr/bin/env bash\n# not deepspeed\nA=1 torchrun \\\n --nproc-per-node 8 t.py"
    )
    assert "p2psync run --nproc-per-node 8 t.py" in nested.in_command([str(script)])
    script.write_text("#!/bin/sh\npython t.py")
    assert "is a shell script. Put `p2psync run` into it" in nested.in_command([str(script)])


@pytest.mark.parametrize(
    ("wrapper", "status"),
    [
        (None, 2),
        pytest.param(f"import os; os.system({shlex.join(TORCHRUN)!r})", 1, marks=pytest.mark.heavy),
        pytest.param(
            f"import sys; from torch.distributed.run import main; sys.argv[1:] = {TORCHRUN[3:]}; main()",
            1,
            marks=pytest.mark.heavy,
        ),
    ],
    ids=["as the command", "started by the script", "called by the script"],
)
def test_the_job_ends_and_prints_the_command_to_use(tmp_path, wrapper, status):
    (tmp_path / "train.py").write_text("import time; time.sleep(600)")
    (tmp_path / "wrapper.py").write_text(wrapper or "")
    with contextlib.closing(Launcher(tmp_path, *(["wrapper.py"] if wrapper else TORCHRUN[1:]))) as launcher:
        assert "p2psync run --nproc-per-node 2 train.py" in " ".join(launcher.finish(status).err.split())


SPAWNING = """
import os, torch.distributed as dist, torch.multiprocessing as mp
def work(rank):
    print("it may work", flush=True)
    os.environ["MASTER_PORT"] = "12355"
    dist.init_process_group("gloo", rank=rank, world_size=1)
if __name__ == "__main__":
    mp.spawn(work)
"""


@pytest.mark.heavy
def test_a_rank_that_the_script_spawns_is_refused_by_name(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING)
    with contextlib.closing(Launcher(tmp_path, "train.py")) as launcher:
        assert "is not one of this job's ranks" in launcher.finish(1).err and "it may work" in launcher.out


@pytest.mark.heavy
def test_machines_that_never_talk_are_told_that_they_ran_alone(tmp_path, stack):
    (tmp_path / "train.py").write_text("")
    first = stack.enter_context(contextlib.closing(Launcher(tmp_path, "--nnodes", 2, "train.py")))
    second = stack.enter_context(contextlib.closing(Launcher(tmp_path, "--join", first.ticket, "train.py")))
    assert "they ran alone" in first.finish().err and "they ran alone" in second.finish().err


def documented_command():
    (command,) = re.findall(r"\$ (accelerate launch .*)", (ROOT / "docs/distributed.md").read_text())
    return command


def test_the_refusal_of_accelerate_prints_the_manuals_command():
    given = "accelerate launch --config_file config.yaml --num_processes 2 train.py"
    assert nested.in_command(given.split()).endswith(documented_command())


CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 4
num_processes: 32
machine_rank: 3
main_process_ip: 127.0.0.1
main_process_port: 29500
fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: false, fsdp_offload_params: true}
"""
ACCELERATED = """
import json, os, accelerate, torch.distributed as dist
state, plugin = accelerate.Accelerator(cpu=True), accelerate.FullyShardedDataParallelPlugin()
state.wait_for_everyone()
facts = dist.get_backend(), state.num_processes, state.mixed_precision, os.environ["ACCELERATE_USE_FSDP"]
facts += plugin.fsdp_version, plugin.reshard_after_forward, type(plugin.cpu_offload).__name__
os.write(1, (json.dumps(facts) + "\\n").encode())
"""


@pytest.mark.heavy
@pytest.mark.lab
def test_an_accelerate_config_file_carries_over_by_the_manuals_command(tmp_path, internet):
    pytest.importorskip("accelerate")
    (tmp_path / "config.yaml").write_text(CONFIG)
    (tmp_path / "train.py").write_text(ACCELERATED)
    program, *words = documented_command().split()
    command = [Path(sys.executable).with_name(program), *words]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    process = internet.site().spawn(*command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True)
    out = process.communicate()[0]
    assert process.returncode == 0
    facts = [json.loads(line) for line in out.splitlines() if line.startswith('["')]
    assert facts == [["p2psync", 2, "bf16", "true", 2, False, "CPUOffloadPolicy"]] * 2
