"""Wherever an interrupt lands in a call, the node keeps nothing of that call."""

import contextlib
import gc
import signal
import sys

import psutil
import pytest
import torch

from p2psync._node import engine
from p2psync._node.follower import Background
from tests.node.test_signals import Preempted, handling, preempt
from tests.support import wait_until


def fetching(node, ticket, **options):
    node.fetch(ticket, **options)


def following(node, ticket, **options):
    next(node.follow(ticket, **options))


def subscribing(node, ticket, **options):
    with node.subscribe(ticket, **options) as updates:
        updates.wait()
        updates.apply()


@contextlib.contextmanager
def signal_at_a_new_place(visited):
    """Python runs handlers as a function begins and as a built-in returns. Gives the place, if there was one left."""
    hit = []

    def watch(frame, event, _):
        if event in ("call", "c_return") and not hit and frame.f_globals.get("__name__", "").startswith("p2psync."):
            place = tuple(f"{each.f_code.co_qualname}:{each.f_lineno}" for each in (frame, frame.f_back))
            if place not in visited:
                visited.add(place)
                hit.append(place)
                signal.raise_signal(signal.SIGTERM)

    sys.setprofile(watch)
    try:
        yield hit
    finally:
        sys.setprofile(None)


@pytest.fixture
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize(
    ("call", "seed"), [(fetching, True), (following, False), (subscribing, False), (subscribing, True)]
)
def test_an_interrupt_anywhere_leaves_nothing_open(
    donor, make_node, tmp_path, quick_collections, monkeypatch, call, seed
):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # pytest's own keeps the frames
    monkeypatch.setattr(engine, "_HOUSEKEEPING_S", 0.05)
    donor.publish({"w": torch.arange(1000.0)})
    node, visited, hit = make_node(cache_dir=tmp_path), set(), True

    def is_clean():
        gc.collect()
        node.unpublish()
        files = [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
        running = [each for each in gc.get_objects() if type(each) is Background]
        return not (files or running or node._engine._resources.seeds)

    while hit:
        with handling(signal.SIGTERM, preempt), contextlib.suppress(Preempted), signal_at_a_new_place(visited) as hit:
            call(node, donor.ticket, into={"w": torch.zeros(1000)}, seed=seed)
        print(hit)
        wait_until(is_clean)
    assert len(visited) > 100


def test_a_dropped_subscription_goes_on_seeding_until_that_is_ended(donor, make_node):
    donor.publish({"w": torch.zeros(1000)})
    updates = (mirror := make_node()).subscribe(donor.ticket, seed=True)
    ended = updates._background._ended
    del updates
    donor.publish({"w": torch.ones(1000)}, step=1)
    wait_until(lambda: [receiver.step for receiver in donor.receivers()] == [1] and mirror._engine._resources.seeders)
    mirror.unpublish()
    wait_until(ended.is_set)
