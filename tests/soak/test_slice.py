"""A slice of the fault campaign, and two crowds. `make soak` runs the whole campaign."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import p2psync
from p2psync._cli.bench.process import Remote
from tests.soak.faults import FAULTS
from tests.soak.scenarios import SCENARIOS
from tests.support import MIB, assert_same, noise


def test_every_scenario_and_fault_ends_in_the_exact_state_or_a_typed_error_and_leaks_nothing():
    """In a process of its own, whose fork server no other test has started."""
    command = [sys.executable, "-m", "tests.soak", "--transfers", "42", "--arenas", "2"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert set(re.findall(r"(?m)^(\w+) +\d", result.stdout)) == {*SCENARIOS, *FAULTS}


class DonorOfNoise:
    def ticket(self, mebibytes):
        self.node = p2psync.Node(listen="127.0.0.1:0", upload_limit=200 * MIB)
        self.node.publish(noise(mebibytes))
        return self.node.ticket


@pytest.mark.heavy
def test_one_donor_serves_64_receivers_at_once(make_node):
    """The donor has a process of its own, or the receivers' threads would starve its handshakes of the GIL."""
    receivers, state = [make_node(listen=None) for _ in range(64)], noise(20)
    together = threading.Barrier(len(receivers))

    def fetch(node):
        together.wait()
        return torch.equal(node.fetch(ticket).state, state)

    with Remote(DonorOfNoise) as donor, ThreadPoolExecutor(len(receivers)) as pool:
        ticket = donor.call("ticket", 20)
        assert all(pool.map(fetch, receivers))


@pytest.mark.filterwarnings("ignore:.*fork.*", "ignore:This DataLoader will create")
def test_data_loader_workers_may_be_forked_while_serving_and_fetching(make_node):
    donor, joiner, state = make_node(upload_limit=12 * MIB), make_node(), {"w": noise(24)}
    donor.publish(state)
    loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork", timeout=60)
    epochs = 0
    with ThreadPoolExecutor(1) as pool:
        fetch = pool.submit(joiner.fetch, donor.ticket)
        while not fetch.done():
            assert [int(item) for item in loader] == list(range(8))  # each epoch forks anew, and its workers exit
            epochs += 1
    assert_same(fetch.result().state, state)
    assert epochs and fetch.result().report.wire_bytes < 1.1 * 24 * MIB  # no lane was disturbed
