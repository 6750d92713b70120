"""Many donors, and receivers that feed each other."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import p2psync
from p2psync._channel.pool import LanePool
from p2psync._fetch.errand import Errand
from p2psync._fetch.receiving import ChunkTransfer
from p2psync._store.catalog import Catalog
from p2psync._wire.messages import Read
from p2psync._wire.ticket import format_ticket
from tests.support import MIB, assert_same, holding_port, noise, once, wait_until


def publish_on(nodes, state, step=1):
    for node in nodes:
        node.publish(state, step=step)
    return [node.ticket for node in nodes]


def test_every_donor_helps_in_proportion_to_its_speed(make_node, joiner):
    tickets = publish_on([make_node(upload_limit=limit * MIB) for limit in (4, 16)], state := noise(60))
    got = joiner.fetch(tickets)
    assert_same(got.state, state)
    slow, fast = (source.wire_bytes for source in got.report.sources)
    assert 0 < 2 * slow < fast and slow + fast < 70 * MIB


def test_two_states_at_one_step_are_never_mixed_but_share_equal_chunks(make_node, joiner):
    first, second = make_node(upload_limit=8 * MIB), make_node()
    first.publish(state := {"own": noise(4, 1), "shared": noise(40)}, step=5)
    second.publish({"shared": noise(40), "own": noise(4, 2)}, step=5)
    got = joiner.fetch([first.ticket, second.ticket])
    assert_same(got.state, state)
    assert got.report.sources[1].wire_bytes > 20 * MIB


def test_donors_may_die_freeze_and_lie_while_a_good_one_remains(make_node, make_proxy, joiner):
    nodes = liar, frozen, dying, _ = [make_node(upload_limit=12 * MIB) for _ in range(4)]
    tickets = publish_on(nodes, state := noise(48))
    with p2psync.Node(listen=None) as other, pytest.raises(ZeroDivisionError):  # has it hash, before it goes bad
        other.fetch(liar.ticket, progress=once(lambda progress: progress.total_bytes, lambda: 1 / 0))
    with liar._engine.catalog.snapshots("default")[0].reading(range(1 << 40)) as data:
        torch.frombuffer(data, dtype=torch.uint8).add_(1)
    tickets[1] = make_proxy(frozen, freeze_at=2 * MIB).ticket
    die = once(lambda p: p.done_bytes > 4 * MIB and any(one.wire_bytes > MIB for one in dying.receivers()), dying.close)
    got = joiner.fetch(tickets, progress=die)
    assert_same(got.state, state)
    lied, _, died, good = got.report.sources
    assert "does not match the manifest" in lied.error and "refused the connection" in died.error
    assert good.error is None and good.wire_bytes > 24 * MIB


@pytest.fixture
def refusals(monkeypatch):
    """The steps that donors were asked for and did not have."""
    steps, pick = [], Catalog._pick

    def watch(catalog, name, step):
        try:
            return pick(catalog, name, step)
        except p2psync.NoStateError:
            steps.append(step)
            raise

    monkeypatch.setattr(Catalog, "_pick", watch)
    return steps


@pytest.fixture(params=["restarted", "empty from the start"])
def with_a_late_donor(request, make_node, stack, refusals, tmp_path):
    """A running fetch, its slow donor, and one that has just told it that it has nothing, as one does that restarts."""
    slow, late = make_node(upload_limit=MIB), make_node(identity=tmp_path / "id")
    slow.publish(noise(64), step=1)
    tickets, moving = [slow.ticket, late.ticket], threading.Event()
    if request.param == "restarted":
        address = late.addresses[0]
        late.close()
        stack.enter_context(holding_port(address))
    pool, joiner = stack.enter_context(ThreadPoolExecutor()), make_node(listen=None, stall_timeout=3)
    running = pool.submit(joiner.fetch, tickets, progress=once(lambda p: p.done_bytes, moving.set))
    assert moving.wait(30)
    if request.param == "restarted":
        late = make_node(identity=tmp_path / "id")
    wait_until(lambda: 1 in refusals)
    return running, slow, late


def test_a_donor_that_publishes_after_it_was_asked_is_used(with_a_late_donor):
    running, _, late = with_a_late_donor
    late.publish(state := noise(64), step=1)
    got = running.result()
    assert_same(got.state, state)
    assert got.report.sources[1].wire_bytes > 32 * MIB and got.report.sources[1].error is None


def test_a_donor_that_then_publishes_another_step_can_take_over(with_a_late_donor):
    running, slow, late = with_a_late_donor
    late.publish("newer", step=2)
    slow.close()
    assert running.result().state == "newer"


def test_a_donor_that_never_publishes_is_reported(make_node, joiner, refusals):
    steady, empty = make_node(upload_limit=4 * MIB), make_node()
    steady.publish(noise(8), step=1)
    asked_again = once(lambda p: p.done_bytes, lambda: wait_until(lambda: 1 in refusals))
    got = joiner.fetch([steady.ticket, empty.ticket], progress=asked_again)
    assert "nothing is published" in got.report.sources[1].error


def test_donors_with_nothing_do_not_take_the_place_of_one_that_has_the_state(make_node, joiner, monkeypatch):
    monkeypatch.setattr("p2psync._fetch.download._MAX_SUPPLIERS", 2)
    slow, fast = publish_on([make_node(upload_limit=MIB), make_node()], noise(24))
    assert joiner.fetch([slow, make_node().ticket, fast]).report.sources[2].wire_bytes > 8 * MIB


def fetch_together(joiners, ticket):
    with ThreadPoolExecutor(len(joiners)) as pool:
        return list(pool.map(lambda joiner: joiner.fetch(ticket), joiners))


@pytest.mark.parametrize("on_disk", [False, True])
def test_joiners_feed_each_other(make_node, tmp_path, on_disk):
    donor = make_node(upload_limit=20 * MIB)
    donor.publish(state := noise(80))
    joiners = [make_node(cache_dir=tmp_path / str(n) if on_disk else None) for n in range(4)]
    results = fetch_together(joiners, donor.ticket)
    for got in results:
        assert_same(got.state, state)
    assert sum(got.report.sources[0].wire_bytes for got in results) < 2.5 * 80 * MIB


@pytest.mark.parametrize("joiners", [1, 4])
def test_only_a_lone_receiver_is_held_to_a_window(make_node, monkeypatch, joiners):
    """Where receivers feed each other, every link has a queue, and giving way to it would starve them all."""
    donor, seen = make_node(upload_limit=20 * MIB), set()
    order, send, crowds = ChunkTransfer._order, Errand.send, {}

    def watch_order(transfer):
        crowds[threading.get_ident()] = transfer._schedule, transfer._schedule.crowd
        order(transfer)

    def watch(errand, request, hear):
        if isinstance(request, Read):
            schedule, crowd = crowds[threading.get_ident()]
            if crowd == schedule.crowd:
                seen.add(((crowd or 1) > 1, request.polite))
        return send(errand, request, hear)

    monkeypatch.setattr(ChunkTransfer, "_order", watch_order)
    monkeypatch.setattr(Errand, "send", watch)
    donor.publish(state := noise(64))
    for got in fetch_together([make_node() for _ in range(joiners)], donor.ticket):
        assert_same(got.state, state)
        assert not any("key" in (source.error or "") for source in got.report.sources)
    assert all(in_crowd != has_window for in_crowd, has_window in seen)
    assert any(in_crowd for in_crowd, _ in seen) == (joiners > 1)


@pytest.mark.parametrize("switched_off_at", ["donor", "joiners"])
def test_feeding_can_be_switched_off(make_node, switched_off_at):
    donor = make_node(upload_limit=30 * MIB, reseed=switched_off_at != "donor")
    donor.publish(noise(24))
    results = fetch_together([make_node(reseed=switched_off_at != "joiners") for _ in range(2)], donor.ticket)
    assert [len(got.report.sources) for got in results] == [1, 1]


def test_a_joiners_ticket_opens_only_that_version_and_only_while_it_fetches(make_node, joiner):
    donor, seed = make_node(upload_limit=4 * MIB), make_node()
    donor.publish(noise(24))
    seed.publish("the joiner's own secret")
    stop = threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(seed.fetch, donor.ticket, progress=once(lambda _: stop.is_set(), lambda: 1 / 0))
        wait_until(lambda: seed._engine._resources.seeds)
        ticket = format_ticket(seed._engine.network.ticket(*seed._engine._resources.seeds))
        with pytest.raises(p2psync.NoStateError):
            joiner.fetch(ticket)
        stop.set()
        assert isinstance(running.exception(), ZeroDivisionError)
    with pytest.raises(p2psync.NotAuthorizedError):
        joiner.fetch(ticket)


def test_an_upload_limit_is_shared_equally_whatever_the_lanes(make_node, monkeypatch):
    donor = make_node(upload_limit=16 * MIB)
    donor.publish(noise(200))
    greedy, modest = make_node(listen=None, download_limit=1e12), make_node(listen=None)  # the limit marks it
    monkeypatch.setattr(LanePool, "_lanes_wanted", lambda pool: (8, 8) if pool._channel.receive_pace else (1, 1))
    rates, stop = {}, threading.Event()

    def watch(node):
        def progress(state):
            rates[node] = state.rate
            if node is modest and state.done_bytes >= 20 * MIB:
                stop.set()
            assert not stop.is_set()

        with pytest.raises(AssertionError):
            node.fetch(donor.ticket, progress=progress)

    with ThreadPoolExecutor() as pool:
        list(pool.map(watch, [greedy, modest]))
    assert rates[greedy] < 2 * rates[modest]


def test_a_full_donor_is_waited_for_beyond_the_stall_timeout(donor, make_node, monkeypatch):
    donor.publish("at last")
    monkeypatch.setattr("p2psync._serve.admission.MAX_LANES", 0)
    threading.Timer(5, monkeypatch.undo).start()
    assert make_node(listen=None, stall_timeout=1).fetch(donor.ticket).state == "at last"


def test_many_receivers_share_a_bounded_number_of_threads(make_node, monkeypatch):
    monkeypatch.setattr("p2psync._serve.admission.MAX_LANES", 8)
    donor = make_node(upload_limit=64 * MIB)
    donor.publish(state := noise(8))
    admitted, lanes = donor._engine.server._admission._lanes, []

    def count(_):
        lanes.append(len(admitted))

    with ThreadPoolExecutor(16) as pool:
        for got in pool.map(
            lambda n: n.fetch(donor.ticket, progress=count), [make_node(listen=None) for _ in range(16)]
        ):
            assert_same(got.state, state)
    assert max(lanes) == 8
