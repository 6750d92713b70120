import os
import re
import subprocess
import sys

import pytest

from tests.cli.conftest import ROOT


@pytest.mark.heavy
@pytest.mark.timeout(900)  # it trains a model, perhaps after downloading it
def test_the_demo_resumes_and_ends_bit_identical():
    command = [sys.executable, ROOT / "examples/demo.py", "distilbert/distilgpt2"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"p2psync: .* MB \(100%\)", done.stderr)  # which other lines of progress show depends on the clock
    [figures] = re.findall(r"(\d+) MB: (\d+) MB were already here, (\d+) MB travelled", done.stdout)
    total, reused, travelled = map(int, figures)
    assert total == 983  # 81.9 million parameters, and two moments for each
    assert reused > 0.45 * total and 0 < travelled < 0.55 * total
    joiner, donor = re.findall(r"sha256 ([0-9a-f]{64})", done.stdout)
    assert joiner == donor
