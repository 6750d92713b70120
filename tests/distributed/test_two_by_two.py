"""One job on two machines of two ranks each: results beside gloo's, and groups within a machine."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from tests.distributed.launching import Launcher

pytestmark = pytest.mark.heavy

SCRIPT = Path(__file__).with_name("two_by_two.py")


@pytest.fixture(scope="module")
def launchers(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("job"), ("--nproc-per-node", 2, SCRIPT)
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(contextlib.closing(Launcher(folder, "--nnodes", 2, *script)))
        second = stack.enter_context(contextlib.closing(Launcher(folder, "--join", first.ticket, *script)))
        for launcher in (first, second):
            launcher.process.wait()
    return first, second


@pytest.mark.parametrize("name", re.findall(r"@check\ndef (\w+)", SCRIPT.read_text()))
def test_on_every_rank(launchers, name):
    lines = [json.loads(line) for each in launchers for line in each.out.splitlines() if line.startswith("{")]
    failures = [line["failure"] for line in lines if line["check"] == name]
    assert failures == [None] * 4, "".join([*filter(None, failures), *(each.err for each in launchers)])


def test_drift_within_a_machine_fails_the_job_and_ends_a_rank_that_waits_in_gloo(launchers):
    for launcher in launchers:
        assert launcher.process.returncode == 1 and "lr is 0.01 on rank 0 and 0.02 on rank 1" in launcher.err
