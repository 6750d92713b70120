"""A transfer outlives its connections, its donor and its version."""

import threading
import time

import pytest
import torch

import p2psync
from p2psync._store.leases import choose_victim
from tests.support import MIB, assert_same, noise, once, wait_until


def test_a_dropped_connection_continues_by_itself(donor, joiner, make_proxy):
    donor.publish(state := noise(96))
    proxy = make_proxy(donor, cut_at=[400, 40 * MIB, 80 * MIB])
    got = joiner.fetch(proxy.ticket)
    assert_same(got.state, state)
    assert got.report.wire_bytes < 180 * MIB  # a cut loses the pieces under way, and starting again would take 216


def test_resume_fetches_only_missing_chunks_even_from_another_donor(make_node, make_proxy):
    first, second, joiner = make_node(), make_node(), make_node(listen=None, stall_timeout=1)
    first.publish(state := {"w": noise(40)})
    second.publish({"other": torch.ones(5), "renamed": state["w"]})
    with pytest.raises(p2psync.StalledError):
        joiner.fetch(make_proxy(first, freeze_at=30 * MIB).ticket)
    got = joiner.fetch(second.ticket)
    assert_same(got.state["renamed"], state["w"])
    assert got.report.reused_bytes >= 10 * MIB
    assert got.report.wire_bytes < got.report.total_bytes - got.report.reused_bytes + MIB


def test_cache_limit_bounds_what_a_failed_fetch_keeps(donor, make_node, make_proxy):
    donor.publish(noise(24))
    joiner = make_node(listen=None, stall_timeout=1, cache_limit=MIB)
    with pytest.raises(p2psync.StalledError):
        joiner.fetch(make_proxy(donor, freeze_at=20 * MIB).ticket)
    assert joiner.fetch(donor.ticket).report.reused_bytes == 0


def test_a_silent_peer_is_named_with_the_phase_and_the_bytes_done(donor, make_node, make_proxy):
    donor.publish(noise(24))
    peer = make_node(listen=None).fetch(donor.ticket).report.sources[0].peer
    message = rf"(?s)no data for 1 s while downloading, at \d+\.\d MB of 25.2 MB. Peer {peer} \(direct\).*fetch again"
    with pytest.raises(p2psync.StalledError, match=message):
        make_node(listen=None, stall_timeout=1).fetch(make_proxy(donor, freeze_at=20 * MIB).ticket)


def test_a_donor_that_goes_away_is_waited_for_and_then_named(make_node):
    donor = make_node(upload_limit=4 * MIB)
    donor.publish(noise(24))
    with pytest.raises(p2psync.StalledError, match="refused the connection"):
        make_node(listen=None, stall_timeout=1).fetch(donor.ticket, progress=once(lambda p: p.done_bytes, donor.close))


def test_a_donor_that_restarts_with_its_identity_is_picked_up(make_node, joiner, tmp_path):
    donor = make_node(upload_limit=8 * MIB, identity=tmp_path / "id")
    donor.publish(state := noise(24))

    def restart():
        donor.close()
        time.sleep(1)
        again = make_node(identity=tmp_path / "id")
        time.sleep(1)  # as if it were loading its checkpoint
        again.publish(state)

    got = joiner.fetch(donor.ticket, progress=(callback := once(lambda p: p.done_bytes > 4 * MIB, restart)))
    assert callback.fired
    assert_same(got.state, state)


def test_a_slow_transfer_that_moves_never_times_out(donor, make_node, make_proxy):
    donor.publish(state := noise(1 / 16))  # one record, which takes four stall timeouts
    got = make_node(listen=None, stall_timeout=1).fetch(make_proxy(donor, trickle=(1600, 0.1)).ticket)
    assert_same(got.state, state)
    assert got.report.seconds > 3


def test_timeout_bounds_the_whole_fetch_and_loses_nothing(make_node, joiner):
    slow, fast = make_node(upload_limit=4 * MIB), make_node()
    for node in (slow, fast):
        node.publish(noise(40))
    with pytest.raises(p2psync.StalledError, match="timeout of 3 s ran out while downloading"):
        joiner.fetch(slow.ticket, timeout=3)
    assert joiner.fetch(fast.ticket).report.reused_bytes > 0


def test_cancelling_frees_both_sides(make_node, joiner):
    donor = make_node(upload_limit=MIB)
    donor.publish(noise(40))

    def working():
        return [thread for thread in threading.enumerate() if thread.name == "p2psync worker"]

    def interrupt():
        assert working()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        joiner.fetch(donor.ticket, progress=once(lambda progress: progress.rate > MIB / 4, interrupt))
    wait_until(lambda: not working(), seconds=5)  # the rest would take the donor 40 s


def frozen_fetch(joiner, proxy, meanwhile):
    def act():
        meanwhile()
        proxy.thaw()

    got = joiner.fetch(proxy.ticket, progress=(callback := once(lambda _: proxy.frozen, act)))
    assert callback.fired
    return got


def test_the_version_in_flight_is_finished_however_many_follow(donor, joiner, make_proxy):
    donor.publish(state := noise(64), step=1)

    def publish_more():
        for step in range(2, 6):
            donor.publish(noise(1, step), step=step)

    got = frozen_fetch(joiner, make_proxy(donor, freeze_at=8 * MIB), publish_more)
    assert got.step == 1
    assert_same(got.state, state)
    assert joiner.fetch(donor.ticket).step == 5


def test_an_evicted_fetch_moves_on_and_keeps_the_chunks_that_match(make_node, joiner, make_proxy):
    donor = make_node(keep_versions=1)
    donor.publish({"frozen": noise(32), "trained": noise(64, 1)}, step=1)
    newer = {"frozen": noise(32), "trained": noise(64, 2)}
    got = frozen_fetch(joiner, make_proxy(donor, freeze_at=24 * MIB), lambda: donor.publish(newer, step=2))
    assert got.step == 2
    assert_same(got.state, newer)
    assert got.report.reused_bytes >= 8 * MIB


def test_an_evicted_fetch_of_an_exact_step_says_so(make_node, joiner):
    donor = make_node(keep_versions=1, upload_limit=8 * MIB)
    donor.publish(noise(32), step=1)
    with pytest.raises(p2psync.NoStateError, match="holds step 2, not step 1"):
        joiner.fetch(donor.ticket, step=1, progress=once(lambda p: p.done_bytes, lambda: donor.publish(1, step=2)))


def test_a_donor_that_always_outruns_the_link_is_reported(make_node):
    donor = make_node(keep_versions=1, upload_limit=30 * MIB)
    state = noise(40)
    donor.publish(state)
    with pytest.raises(p2psync.StalledError, match="keeps replacing its state.*keep_versions"):
        make_node(listen=None, stall_timeout=2).fetch(donor.ticket, progress=lambda _: donor.publish(state.add_(1)))


@pytest.mark.parametrize(("demands", "victim"), [([0, 0], 0), ([2, 0], 1), ([2, 2], 1), ([1, 2], 0), ([2, 0, 0], 1)])
def test_eviction_spares_what_is_being_fetched(demands, victim):
    assert choose_victim(demands) == victim


def test_a_look_at_a_small_part_does_not_cost_a_failed_fetch_its_chunks(donor, make_node, make_proxy):
    donor.publish({"large": noise(24), "small": torch.ones(3)})
    joiner = make_node(listen=None, stall_timeout=1)
    with pytest.raises(p2psync.StalledError):
        joiner.fetch(make_proxy(donor, freeze_at=20 * MIB).ticket)
    joiner.fetch(donor.ticket, include="small")
    assert joiner.fetch(donor.ticket).report.reused_bytes >= MIB


def test_a_blip_does_not_send_a_fetch_to_an_older_step(make_node, joiner, tmp_path):
    newest, older = make_node(upload_limit=8 * MIB, identity=tmp_path / "id"), make_node()
    newest.publish(state := noise(24), step=2)
    older.publish("stale", step=1)

    def restart():
        newest.close()
        time.sleep(1)
        make_node(identity=tmp_path / "id").publish(state, step=2)

    assert joiner.fetch([older.ticket, newest.ticket], progress=once(lambda p: p.done_bytes, restart)).step == 2


def test_a_fetch_fails_over_to_the_next_donor(make_node):
    joiner = make_node(listen=None, stall_timeout=1)
    newest, older = make_node(upload_limit=8 * MIB), make_node()
    newest.publish({"same": noise(24), "step": 2}, step=2)
    older.publish(state := {"same": noise(24), "step": 1}, step=1)
    got = joiner.fetch([older.ticket, newest.ticket], progress=once(lambda p: p.done_bytes > 4 * MIB, newest.close))
    assert_same(got.state, state)
    assert got.step == 1 and got.report.reused_bytes > 4 * MIB
