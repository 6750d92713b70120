"""examples/follow_weights.py, with each worker behind a NAT of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.lab, pytest.mark.heavy]

ROOT = Path(__file__).parents[2]


def test_two_workers_behind_nat_keep_generating_on_the_newest_weights(lab):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for kind in (AutoModelForCausalLM, AutoTokenizer):  # the lab's hosts reach no hub
        kind.from_pretrained("distilbert/distilgpt2")
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

    def start(host, *arguments):
        command = sys.executable, str(ROOT / "examples/follow_weights.py"), *arguments, "--steps", "2"
        return host.spawn(*command, env=env, stdout=subprocess.PIPE, text=True)

    trainer = start(lab.host("cloud"), "trainer")
    ticket = trainer.stdout.readline().strip()
    workers = [start(lab.host(nat, nat=[nat]), "worker", ticket) for nat in ("cone", "symmetric")]
    for worker in workers:
        output = worker.communicate()[0]
        assert worker.returncode == 0
        first, *_, last = re.findall(r"step (\d+) \(([\d.]+) of 164 MB.*: 'It is a truth universally \w", output)
        assert (first[0], last[0]) == ("0", "2") and float(last[1]) < 5
    assert trainer.wait() == 0
