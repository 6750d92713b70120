import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]


def output_of(example):
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, ROOT / "examples" / example], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_second_process_joins_the_fine_tune_midway():
    output = output_of("join_finetune.py")
    (joined,) = map(int, re.findall(r"joined at step (\d+)", output))
    one, other = re.findall(r"weights at step (\d+): sha256 (\w+)", output)
    assert one == other and 2 <= joined < int(one[0])


def test_the_lora_join_leaves_the_base_where_it_is():
    output = output_of("join_lora.py")
    [(reused, moved)] = re.findall(r"([\d.]+) MB were here and ([\d.]+) MB travelled", output)
    assert float(reused) > 327 and float(moved) < 4.2  # 82 million frozen parameters, and 332,000 with two moments
    losses = re.findall(r"loss (\S+) at the donor, (\S+) at the joiner", output)
    assert len(losses) == 2 and all(theirs == ours for theirs, ours in losses)


def test_a_sharded_lora_run_is_evaluated_elsewhere_from_its_adapters_alone():
    output = output_of("evaluate_sharded_lora.py")
    sizes = re.findall(r"([\d.]+) MB were here and ([\d.]+) MB travelled", output)
    assert len(sizes) == 2 and all(float(reused) > 327 and float(moved) < 3 for reused, moved in sizes)
    losses = re.findall(r"loss (\S+) on the ranks, (\S+) here", output)
    assert losses and all(float(theirs) == pytest.approx(float(ours), abs=1e-4) for theirs, ours in losses)
