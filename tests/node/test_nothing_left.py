"""Wherever an interrupt lands in a call, the node keeps nothing of that call."""

import contextlib
import datetime
import gc
import signal
import sys
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import p2psync.distributed
from p2psync._node import engine
from p2psync._node.follower import Background
from p2psync._node.portal import Portal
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


def interrupted_everywhere(call):
    """Makes the call again and again, with a handler that raises at a new place each time. Yields after each.

    Python runs handlers as a function begins and as a built-in returns, in the `threading` that p2psync calls too.
    """
    visited, hit = set(), [True]

    def watch(frame, event, _):
        if hit or event not in ("call", "c_return"):
            return
        place = []
        while (module := frame.f_globals.get("__name__", "")) == "threading":
            place, frame = [*place, (frame.f_code.co_qualname, frame.f_lineno)], frame.f_back
        place = (*place, *((each.f_code.co_qualname, each.f_lineno) for each in (frame, frame.f_back or frame)))
        if module.startswith("p2psync.") and place not in visited:
            visited.add(place)
            hit.append(place)
            signal.raise_signal(signal.SIGTERM)

    while hit:
        hit.clear()
        with handling(signal.SIGTERM, preempt), contextlib.suppress(Preempted):
            sys.setprofile(watch)
            try:
                call()
            finally:
                sys.setprofile(None)
        print(*hit)
        yield
    assert len(visited) > 20


@pytest.fixture(autouse=True)
def _quick_collections(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # pytest's own keeps the frames
    monkeypatch.setattr(engine, "_HOUSEKEEPING_S", 0.05)


@pytest.mark.parametrize(
    ("call", "seed"), [(fetching, True), (following, False), (subscribing, False), (subscribing, True)]
)
def test_an_interrupt_anywhere_leaves_nothing_open(donor, make_node, tmp_path, call, seed):
    donor.publish({"w": torch.arange(1000.0)})
    node = make_node(cache_dir=tmp_path)

    def is_clean():
        gc.collect()
        node.unpublish()
        files = [file for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))]
        running = [each for each in gc.get_objects() if type(each) is Background]
        return not (files or running or node._engine._resources.seeds)

    for _ in interrupted_everywhere(lambda: call(node, donor.ticket, into={"w": torch.zeros(1000)}, seed=seed)):
        wait_until(is_clean)


def test_collectives_go_on_after_an_interrupt_anywhere_in_one(donor, stack):
    p2psync.distributed.init_process_group(donor, world_size=1)
    stack.callback(dist.destroy_process_group)
    tensor = torch.ones(4)
    for _ in interrupted_everywhere(lambda: dist.all_reduce(tensor)):
        assert dist.all_reduce(tensor, async_op=True).wait(datetime.timedelta(seconds=30))


def test_an_interrupt_anywhere_in_the_start_of_a_loop_ends_its_thread():
    portals, before = [], set(threading.enumerate())
    for _ in interrupted_everywhere(lambda: portals.append(Portal(contextlib.nullcontext))):
        while portals:
            portals.pop().close()
        wait_until(lambda: all(thread.name != "p2psync node" for thread in set(threading.enumerate()) - before))


@pytest.mark.parametrize("is_published", [True, False])
def test_a_dropped_subscription_goes_on_seeding_until_that_is_ended(donor, make_node, is_published):
    updates = (mirror := make_node()).subscribe(donor.ticket, seed=True, wait=True)
    ended = updates._background._ended
    del updates
    wait_until(lambda: len(mirror._engine._backstops) == 1)  # the follower's is left
    if is_published:
        donor.publish({"w": torch.ones(1000)}, step=1)
        wait_until(lambda: any(seed.final and seed.is_readable for seed in mirror._engine._resources.seeds.values()))
    wait_until(lambda: mirror._engine._resources.seeders)
    assert not ended.is_set()
    mirror.unpublish()
    wait_until(ended.is_set)
