"""A slice of the fault campaign, and two crowds. `make soak` runs the whole campaign."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.soak import campaign
from tests.support import MIB, assert_same, noise


def test_each_fault_ends_in_the_exact_state_or_a_typed_error_and_leaks_nothing():
    """In a process of its own, whose fork server no other test has started."""
    command = [sys.executable, "-m", "tests.soak", "--transfers", str(4 * len(campaign.FAULTS)), "--arenas", "2"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{4 * len(campaign.FAULTS)} transfers kept the promise" in result.stdout


def test_one_donor_serves_64_receivers_at_once(make_node):
    donor, state = make_node(upload_limit=200 * MIB), {"w": noise(20)}
    donor.publish(state)
    receivers = [make_node(listen=None) for _ in range(64)]
    with ThreadPoolExecutor(len(receivers)) as pool:
        for same in pool.map(lambda node: torch.equal(node.fetch(donor.ticket).state["w"], state["w"]), receivers):
            assert same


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
