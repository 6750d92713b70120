"""A joiner enters in step: it never takes an optimizer step that the others do not take with it."""

import time

import pytest

from tests.support import wait_until

SHAPES = [(500, 1000)]
MANUAL = {"shapes": SHAPES, "target_batch_size": 4, "average_state_every": 10**6, "verbose": True}


def end_epoch_alone(peer):
    """As a peer does that has yet to hear of the joiner."""
    optimizer = peer.subject
    optimizer._begin_averaging_gradients = lambda _: False
    optimizer._maybe_schedule_gradient_averaging = lambda: None
    peer.step()
    del optimizer._begin_averaging_gradients, optimizer._maybe_schedule_gradient_averaging
    peer.announce_epoch()


def before_commit(peer, gate):
    """Hold the next load between its download and its commit."""
    schema = peer.averager._schema

    def gated(*args):
        del peer.averager._schema
        made = schema(*args)
        committing = made.committing

        def wait(patience):
            (gate / "downloaded").touch()
            wait_until((gate / "go").exists)
            return committing(patience)

        made.committing = wait
        return made

    peer.averager._schema = gated


def meet(peers, run, **options):
    donor, joiner, _ = peers
    donor.build("optimizer", run, **MANUAL, node_options={"compression": "on"})
    donor.run(end_epoch_alone)
    joiner.build("optimizer", run, seed=1, **MANUAL, **options)
    joiner.await_donors(1)
    return donor, joiner


@pytest.mark.parametrize("catch_up", [True, False])
def test_a_joiner_that_lands_an_epoch_behind_fetches_the_last_delta(peers, run, tmp_path, catch_up):
    donor, joiner = meet(peers, run, catch_up=catch_up)
    before = donor.state()
    donor.run(note_snapshots)
    joiner.run(before_commit, tmp_path)
    load = joiner.begin("load")
    wait_until((tmp_path / "downloaded").exists)
    donor.run(end_epoch_alone)
    (tmp_path / "go").touch()
    load.result()
    report = joiner.report()
    if catch_up:
        assert joiner.state() == donor.state() and (report.step, report.statistics_step) == (2, 2)
        assert donor.run(getattr, "snapshot_steps") == [1, 2]  # the base was kept for it
    else:
        assert joiner.state() == before | {"epoch": 2}


def note_snapshots(peer):
    """As they are when one is offered. The base goes soon after the joiner has finished."""
    catalog = peer.averager._endpoint.core.catalog
    checkout = catalog.checkout

    def noting(name, *args):
        offered = checkout(name, *args)
        peer.snapshot_steps = [snapshot.step for snapshot in catalog.snapshots(name)]
        return offered

    catalog.checkout = noting


def test_a_joiner_whose_donor_ends_the_epoch_without_it_loads_the_result(peers, run):
    donor, joiner = meet(peers, run, averaging_timeout=3, next_chunk_timeout=1)
    joiner.load()
    donor.run(end_epoch_alone)
    joiner.step()
    assert joiner.state() == donor.state()
    assert "Beginning optimizer step" not in joiner.log()


def train_until(peer, epoch):
    while peer.subject.local_epoch < epoch:
        peer.batch()
        time.sleep(0.2)


def is_entering(peer):
    return peer.subject._entry.is_open


def test_once_it_has_averaged_it_is_in_with_the_same_statistics(peers, run):
    options = {**MANUAL, "target_batch_size": 30}
    donor, joiner, _ = peers
    donor.build("optimizer", run, **options)
    donor.run(end_epoch_alone)
    joiner.build("optimizer", run, seed=1, **options)
    joiner.await_donors(1)
    joiner.load()
    epochs = iter(range(4, 12))
    while joiner.run(is_entering) and (epoch := next(epochs, None)):
        for call in [peer.begin(train_until, epoch) for peer in (donor, joiner)]:
            call.result()
    assert joiner.state()["optimizer"] == donor.state()["optimizer"] and not joiner.run(is_entering)
