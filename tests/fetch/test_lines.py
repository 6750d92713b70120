"""The life of the channel between a receiver and a donor."""

import contextlib
import operator
import os
import sys
import traceback
import types

import pytest
import trio

from p2psync._channel.lane_count import MOST_AT_START
from p2psync._fetch import line as line_module
from p2psync._fetch.line import Lines
from p2psync._node import api
from p2psync._options import Settings
from p2psync._wire.messages import Data
from tests.fetch.ends import simulated
from tests.support import MIB, assert_same, noise, once, wait_until


def dialer(ticket):
    return types.SimpleNamespace(label="donor", ticket=ticket, close=tuple)


def used(lines, ticket, lanes=1, distance=0.1, path="direct"):
    line = lines.take(dialer(ticket))
    line.pool.newest, line.channel.workers = types.SimpleNamespace(distance=distance, path=path), [None] * lanes
    return line


@pytest.fixture
def lines():
    return Lines(Settings(), None, lambda _: None)


@pytest.mark.parametrize(
    ("facts", "is_kept"), [({}, True), ({"distance": 0}, False), ({"path": "tunnel"}, False), ({"lanes": 0}, False)]
)
@simulated
async def test_a_line_serves_the_next_fetch_unless_it_is_near_dead_or_a_tunnel(lines, facts, is_kept):
    lines.keep(line := used(lines, "ticket", **facts))
    assert lines.take(dialer("another key")) is not line
    assert (lines.take(dialer("ticket")) is line) == is_kept != line.life.cancel_called
    assert lines.take(dialer("ticket")) is not line


@simulated
async def test_a_line_through_a_relay_holds_its_place_there_for_a_moment_only(lines):
    lines.keep(line := used(lines, "ticket", path="relayed"))
    assert lines.take(dialer("ticket")) is line
    lines.keep(line)
    await trio.sleep(2)
    assert lines.take(dialer("ticket")) is not line


@simulated
async def test_a_line_whose_time_is_up_is_not_taken_while_it_closes(lines):
    lines.keep(line := used(lines, "ticket"))
    await trio.sleep_until(line.life.deadline)
    assert lines.take(dialer("ticket")) is not line


@simulated
async def test_warm_lanes_are_bounded_and_the_oldest_go_first(lines):
    kept = [used(lines, number, lanes=120) for number in range(50)]
    twin = used(lines, 49)
    for line in (*kept, twin):
        lines.keep(line)
    warm = [line for line in kept if not line.life.cancel_called]
    assert warm == kept[-len(warm) :] and twin.life.cancel_called
    assert sum(line.channel.most for line in warm) == len(warm) * MOST_AT_START <= line_module._WARM_LANES


@pytest.mark.parametrize("times", [1, 3])
def test_a_donor_that_loses_its_session_in_mid_fetch_costs_only_what_was_under_way(make_node, joiner, times):
    donor, lost = make_node(upload_limit=24 * MIB), set()
    donor.publish(state := noise(16))

    async def lose():
        for session in api.of(donor).server._sessions.values():
            session.is_over = True
            session._nursery.cancel_scope.cancel()
            lost.add(session)

    mishaps = [once(lambda p, n=n: p.done_bytes > 3 * n * MIB, lambda: api.of(donor).run(lose)) for n in range(times)]
    got = joiner.fetch(donor.ticket, progress=lambda progress: [mishap(progress) for mishap in mishaps])
    assert_same(got.state, state)
    assert lost and got.report.sources[0].error is None and got.report.wire_bytes < (17 + 8 * times) * MIB


@pytest.mark.parametrize("ending", ["whole", "given up", "warm"])
def test_no_thread_works_and_no_descriptor_is_open_after_a_fetch(make_node, joiner, monkeypatch, ending):
    def usage():
        frames = [frame for frame in sys._current_frames().values() for frame, _ in traceback.walk_stack(frame)]
        working = sum(
            frame.f_globals["__name__"].startswith(("p2psync._channel", "p2psync._serve")) for frame in frames
        )
        return len(os.listdir("/proc/self/fd")), working

    donor = make_node(upload_limit=40 * MIB)
    donor.publish(noise(8))
    before = usage()
    if ending == "warm":
        monkeypatch.setattr(line_module, "FAR_S", 0)
        monkeypatch.setattr(line_module, "_WARM_S", 0.2)
    with pytest.raises(ZeroDivisionError) if ending == "given up" else contextlib.nullcontext():
        joiner.fetch(donor.ticket, progress=once(lambda p: ending == "given up" and p.done_bytes, lambda: 1 / 0))
    server = api.of(donor).server
    wait_until(lambda: all(map(operator.le, usage(), before)) and server.is_idle and not server._sessions)
    assert not joiner._engine._resources.lines._warm and not server._receivers._counted


def test_a_warm_line_serves_one_fetch_after_another_and_each_counts_its_own_bytes(
    donor, joiner, make_proxy, monkeypatch
):
    monkeypatch.setattr(line_module, "FAR_S", 0)
    monkeypatch.setattr(line_module, "_WARM_S", 600)
    proxy = make_proxy(donor)
    donor.publish(noise(1))
    joiner.fetch(proxy.ticket)
    [session] = api.of(donor).server._sessions.values()
    for step in range(1, 4):
        donor.publish(step, step=step)
        got = joiner.fetch(proxy.ticket)
        assert got.state == step and got.report.wire_bytes < 2000
    assert list(api.of(donor).server._sessions.values()) == [session]
    proxy.cut()
    assert joiner.fetch(proxy.ticket).state == 3


def test_what_comes_late_of_one_fetch_does_not_count_in_the_next(donor, joiner, make_proxy, monkeypatch):
    """The first ends while a lane is still bringing a piece, as when another lane has brought its copy."""
    monkeypatch.setattr(line_module, "FAR_S", 0)
    monkeypatch.setattr(line_module, "_WARM_S", 600)
    monkeypatch.setattr(line_module, "MAX_WITHOUT_BBR", 1)
    proxy = make_proxy(donor)
    donor.publish(0)
    joiner.fetch(proxy.ticket)
    [session], [line] = api.of(donor).server._sessions.values(), joiner._engine._resources.lines._warm.values()
    proxy.freeze_at, before = proxy.forwarded[1] + 1000, line.channel.traffic.received
    session.reply(-1, Data(), bytes(MIB // 4))
    wait_until(lambda: line.channel.traffic.received > before + 1000)
    donor.publish(1, step=1)
    got = joiner.fetch(proxy.ticket, progress=lambda _: line.errands and proxy.thaw())
    assert got.state == 1 and got.report.wire_bytes < 10_000
