import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_second_peer_takes_over_a_real_model_and_both_train_on():
    command = [sys.executable, ROOT / "examples/hivemind_two_peers.py"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    first, second = re.findall(r"epoch 1, sha256 (\w+)", done.stdout)
    assert first == second
    assert "(direct): 272.6 MB" in done.stderr
    assert done.stdout.count("finished epoch 2") == 2
