"""A live run among other peers and other uses of its node."""

import pytest
import torch

import p2psync
from p2psync._store.live import Patience
from p2psync._threads import Stop
from tests.support import once


def advance(sync, steps):
    for _ in range(steps):
        with sync.updating():
            pass


def test_a_follower_is_never_given_a_snapshot_older_than_its_last(make_node, joiner):
    donor = make_node(keep_versions=4)
    sync = p2psync.TrainingSync(donor, model=torch.nn.Linear(4, 4))
    for slow_joiner in (b"one", b"other"):
        donor._engine.catalog.checkout("default", sync.step, slow_joiner, Patience()).compute_hashes(Stop())
        advance(sync, 5)
    versions = joiner.follow(donor.ticket)
    assert [next(versions).step, next(versions).step] == [5, 10]


def test_a_waiting_peer_cannot_undo_unpublish(donor, joiner):
    sync = p2psync.TrainingSync(donor, model=torch.nn.Linear(4, 4))
    (block := sync.paused()).__enter__()

    def withdraw():
        donor.unpublish()
        block.__exit__(None, None, None)

    with pytest.raises(p2psync.NoStateError):
        joiner.fetch(donor.ticket, progress=once(lambda progress: "paused" in progress.phase, withdraw))
    assert donor._engine.catalog.names() == []


def test_publishing_under_a_runs_name_is_refused(donor):
    p2psync.TrainingSync(donor, model=torch.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="a TrainingSync serves the name 'default'"):
        donor.publish(1)


def test_a_busy_donor_gives_way_to_an_idle_one_at_its_step(make_node):
    nodes = [make_node(), make_node()]
    busy, _ = (p2psync.TrainingSync(node, model=torch.nn.Linear(4, 4)) for node in nodes)
    with busy.paused():
        got = make_node(listen=None, stall_timeout=1).fetch([node.ticket for node in nodes], timeout=15)
    assert "still paused" in got.report.sources[0].error


def test_a_timeout_says_what_the_donor_was_doing(donor, joiner):
    sync = p2psync.TrainingSync(donor, model=torch.nn.Linear(4, 4))
    with sync.paused(), pytest.raises(p2psync.StalledError, match="which is paused"):
        joiner.fetch(donor.ticket, timeout=3)


def test_a_fused_optimizer_that_joins_an_unfused_one_works_with_a_scaler(donor, joiner):
    def make(node, **options):
        model, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        sync = p2psync.TrainingSync(node, model=model, optimizer=optimizer, scaler=scaler)

        def step():
            scaler.scale(model(torch.ones(2, 4)).sum()).backward()
            with sync.updating():
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
            return model.weight

        return sync, step

    (_, theirs), (sync, ours) = make(donor), make(joiner, fused=True)
    theirs()
    sync.load(donor.ticket)
    assert torch.equal(ours(), theirs())
