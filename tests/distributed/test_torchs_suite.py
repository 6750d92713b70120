import subprocess
import sys

import pytest

from tests.distributed.launching import ROOT

pytestmark = pytest.mark.heavy


def test_torchs_own_tests_pass_but_for_those_that_want_gloos_name_or_words():
    command = [sys.executable, "-m", "tests.distributed.torchs_suite"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
