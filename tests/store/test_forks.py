"""A training process forks, for example for a DataLoader's workers."""

import torch

from p2psync._node import api
from tests.staging.support import passes_after_fork
from tests.support import MIB


def test_a_forked_child_inherits_no_page_of_a_snapshot(make_node):
    node, state = make_node(keep_versions=1), torch.ones(64 * MIB, dtype=torch.uint8)
    node.publish(state)
    (snapshot,) = api.of(node).catalog.snapshots("default")

    def inherits_nothing():
        with snapshot.reading(range(MIB)) as data:
            assert not any(data)

    assert passes_after_fork(inherits_nothing)
    with snapshot.reading(range(MIB)) as data:
        assert all(data)


def test_a_forked_child_keeps_a_state_that_was_fetched_into_an_old_snapshots_memory(donor, joiner):
    joiner.publish(torch.zeros(32 * MIB, dtype=torch.uint8))
    with api.of(joiner).catalog.snapshots("default")[0].reading(range(1)) as data:
        address = torch.frombuffer(data, dtype=torch.uint8).data_ptr()
    joiner.unpublish()
    donor.publish(torch.ones(32 * MIB, dtype=torch.uint8))
    state = joiner.fetch(donor.ticket).state

    def sees_it():
        assert state.numpy().all()

    assert state.data_ptr() == address
    assert passes_after_fork(sees_it)
