"""The classes behave as hivemind's do, and work beside them."""

import asyncio
import functools
import inspect
import threading
import time

import hivemind
import pytest
import torch
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager

import p2psync.hivemind
from p2psync import SyncError
from p2psync.hivemind import _compatibility
from tests.hivemind.peer import ADAM, OURS, STOCK, digest, power_sgd
from tests.support import wait_until

MODES = {
    "plain": {"offload_optimizer": False},
    "offloaded": {"offload_optimizer": True},
    "delayed": {"delay_optimizer_step": True, "delay_grad_averaging": True},
    "local updates": {"use_local_updates": True},
    "averaged statistics": {"offload_optimizer": False, "average_opt_statistics": ["exp_avg_sq"]},
}
TUNNEL = {"listen": None}


def mirrors_agree(peer):
    averager = peer.averager
    return all(map(torch.equal, averager._local_tensors(), averager._averaged_tensors))


def identities(peer):
    return {id(value) for state in peer.averager.optimizer.state.values() for value in state.values()}


@pytest.mark.parametrize("mode", MODES)
def test_a_joiner_takes_over_the_exact_state(peers, run, mode):
    donor, joiner, _ = peers
    scheduler = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=2, gamma=0.5)
    donor.build("optimizer", run, scheduler=scheduler, **MODES[mode])
    donor.step(5)
    joiner.build("optimizer", run, seed=1, scheduler=scheduler, **MODES[mode])
    before = joiner.run(identities)
    joiner.await_donors(1)
    joiner.load()
    assert joiner.state() == donor.state()  # the learning rate too, which stock hivemind decays twice
    assert joiner.run(mirrors_agree) and joiner.run(identities) == before
    assert [(source.peer, source.path) for source in joiner.report().sources] == [(donor.id(), "direct")]
    assert not joiner.log("WARNING", "ERROR")


@pytest.mark.parametrize("stock_donor", [True, False], ids=["from stock", "to stock"])
def test_state_travels_between_stock_peers_and_ours(peers, run, stock_donor):
    donor, joiner, _ = peers
    shapes = [(300, 300), (0,), ()]
    donor.build("optimizer", run, stock=stock_donor, shapes=shapes)
    donor.step(3)
    joiner.build("optimizer", run, stock=not stock_donor, shapes=shapes, seed=1)
    joiner.await_donors(1)
    joiner.load()
    assert joiner.state() == donor.state()
    assert (f"{donor.id()} runs stock hivemind" in joiner.log()) == stock_donor


def average(peer):
    gathered = peer.averager.step(timeout=30)
    return len(gathered), [tensor.tolist() for tensor in peer.averager._averaged_tensors]


def test_stock_peers_and_ours_average_together(peers, run):
    options = {"target_group_size": 3, "min_group_size": 3, "min_matchmaking_time": 2, "request_timeout": 1}
    for seed, peer in enumerate(peers):
        peer.build("plain", run, stock=seed == 0, seed=seed, shapes=[(4,)], **options)
    sizes, results = zip(*(call.result() for call in [peer.begin(average) for peer in peers]), strict=True)
    mean = sum(torch.randn(4, generator=torch.Generator().manual_seed(seed)) for seed in range(3)) / 3
    assert sizes == (3, 3, 3)
    for result in results:
        torch.testing.assert_close(torch.tensor(result[0]), mean)


def train_until(peer, epoch):
    while peer.subject.local_epoch < epoch:
        peer.batch()
        time.sleep(0.05)
    peer.averager.step(wait_for_delayed_updates=True)
    return peer.parameters[0].tolist()


def test_a_mixed_run_trains_in_step(peers, run):
    options = {"target_batch_size": 60, "delay_state_averaging": False, "verbose": True}
    for seed, peer in enumerate(peers[:2]):
        peer.build("optimizer", run, stock=seed == 0, seed=seed, **options)
    first, second = (call.result() for call in [peer.begin(train_until, 2) for peer in peers[:2]])
    torch.testing.assert_close(torch.tensor(first), torch.tensor(second))
    assert "Averaged gradients with 2 peers" in peers[1].log()


def test_a_donor_without_a_port_serves_through_libp2p(peers, run):
    donor, joiner, _ = peers
    donor.build("state", run, shapes=[(2000, 1000)], node_options=TUNNEL)
    donor.step()
    joiner.build("state", run, shapes=[(2000, 1000)], seed=1, node_options=TUNNEL)
    joiner.await_donors(1)
    joiner.load()
    assert joiner.state() == donor.state()
    assert [source.path for source in joiner.report().sources] == ["tunnel"]
    assert donor.listening() == []


def load_without_waiting(peer):
    async def awaited():
        return await peer.averager.load_state_from_peers(wait=False)

    results = [peer.averager.load_state_from_peers(wait=False).result(30), asyncio.run(awaited())]
    return [result and [digest(tensor) for tensor in result[1]] for result in results]


@pytest.mark.parametrize("kind", ["plain", "state"])
def test_wait_false_gives_a_future(peers, run, kind):
    donor, joiner, _ = peers
    donor.build(kind, run)
    joiner.build(kind, run, seed=1)
    joiner.await_donors(1)
    results = joiner.run(load_without_waiting)
    if kind == "plain":
        assert results == [donor.tensors()] * 2
    else:
        assert results == [None, None] and joiner.state() == donor.state()


def cancel_midway(peer):
    future = peer.averager.load_state_from_peers(wait=False)
    wait_until(lambda: peer.averager._last_load and peer.averager._last_load.most_bytes > 2e6)
    assert future.cancel()


def change_every_value(peer):
    with peer.averager.get_tensors() as tensors:
        tensors[0].mul_(2)


def test_a_cancelled_load_resumes_although_the_donor_has_changed(peers, run):
    donor, joiner, _ = peers
    donor.build("plain", run, shapes=[(3000, 1000)], node_options={"upload_limit": 8e6})
    joiner.build("plain", run)
    joiner.await_donors(1)
    before = donor.tensors()
    joiner.run(cancel_midway)
    donor.run(change_every_value)
    assert joiner.load()[1] == before and joiner.report().reused_bytes > 2e6
    assert joiner.load()[1] == donor.tensors() != before


def with_custom_state(base):
    class Custom(base):
        calls = 0

        def get_current_state(self):
            self.calls += 1
            with self.get_tensors() as tensors:
                return {"calls": self.calls, "long": (b"\xff" * 10_000,)}, [tensors[0] * self.calls]

    return Custom


def build_custom(peer, run, stock, **options):
    peer.build((with_custom_state((STOCK if stock else OURS)["plain"]), "plain"), run, **options)


@pytest.mark.parametrize(("stock_donor", "stock_joiner"), [(False, False), (True, False), (False, True)])
def test_an_overridden_get_current_state_is_called_for_each_load(peers, run, stock_donor, stock_joiner):
    donor, joiner, _ = peers
    donor.run(build_custom, run, stock_donor)
    joiner.run(build_custom, run, stock_joiner, seed=1)
    joiner.await_donors(1)
    original = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    for calls in (1, 2, 3):
        assert joiner.load() == ({"calls": calls, "long": (b"\xff" * 10_000,)}, [digest(original * calls)])


class Extended(p2psync.hivemind.TrainingStateAverager):
    def get_current_state(self):
        with self.lock_optimizer:
            metadata, tensors, infos = super().get_current_state()
        with self.get_tensors():
            return {**metadata, "note": 1}, [*tensors, torch.ones(3)], [*infos, infos[0]]


def test_a_training_state_can_be_extended_under_hiveminds_locks(peers, run):
    donor, joiner, _ = peers
    donor.build((Extended, "state"), run, offload_optimizer=True)
    donor.step(2)
    joiner.build((Extended, "state"), run, seed=1, offload_optimizer=True)
    joiner.await_donors(1)
    joiner.load()
    assert joiner.state() == donor.state()


def test_the_highest_priority_serves_while_it_shares(peers, run):
    low, high, joiner = peers
    for seed, peer in enumerate(peers):
        peer.build("plain", run, seed=seed, stock=peer is high)
    high.set(state_sharing_priority=5)
    joiner.await_donors(1, priority=5)
    joiner.await_donors(2)
    assert joiner.load()[1] == high.tensors()
    high.set(allow_state_sharing=False)
    assert joiner.load()[1] == low.tensors()
    low.set(allow_state_sharing=False)
    assert joiner.load() is None and joiner.report() is None
    joiner.await_donors(0)
    low.set(allow_state_sharing=True)
    joiner.await_donors(1)
    assert joiner.load()[1] == low.tensors()


def test_among_equals_a_p2psync_donor_is_preferred(peers, run):
    stock, ours, joiner = peers
    for seed, peer in enumerate(peers):
        peer.build("plain", run, seed=seed, stock=peer is stock)
    joiner.await_donors(2)
    assert all(joiner.load()[1] == ours.tensors() for _ in range(4))


def test_state_compression_applies_only_to_stock_joiners(peers, run):
    donor, ours, stock = peers
    donor.build("plain", run, state_compression=hivemind.compression.Float16Compression())
    for joiner in (ours, stock):
        joiner.build("plain", run, seed=1, stock=joiner is stock, allow_state_sharing=False)
        joiner.await_donors(1)
    halved = torch.randn(64, 32, generator=torch.Generator().manual_seed(0)).half().float()
    assert ours.load()[1] == donor.tensors()
    assert stock.load()[1][0] == digest(halved)


@pytest.mark.parametrize("kind", ["state", "optimizer"])
def test_a_client_loads_but_neither_listens_nor_serves(peers, run, kind):
    donor, client, _ = peers
    donor.build(kind, run)
    donor.step(2)
    client.build(kind, run, seed=1, client_mode=True, node_options={"listen": "127.0.0.1:0"})
    client.await_donors(1)
    client.load()
    assert client.state() == donor.state()
    assert client.listening() == []
    donor.load()
    assert donor.report() is None and "No other peer shares its state" in donor.log("INFO")


def power_sgd_matrices(peer):
    return [digest(matrix) for matrix in peer.subject.grad_averager._qs]


@pytest.mark.parametrize(("stock_donor", "stock_joiner"), [(False, False), (True, False), (False, True)])
def test_power_sgd_matrices_travel(peers, run, stock_donor, stock_joiner):
    donor, joiner, _ = peers
    donor.build("optimizer", run, stock=stock_donor, grad_averager_factory=power_sgd(2))
    joiner.build("optimizer", run, stock=stock_joiner, seed=1, grad_averager_factory=power_sgd(2))
    joiner.run(spoil_matrices)
    joiner.await_donors(1, prefix=f"{run}_grad_averager")
    joiner.await_donors(1)
    joiner.load()
    assert joiner.run(power_sgd_matrices) == donor.run(power_sgd_matrices)
    assert ("slow path" in joiner.log()) == stock_donor


def spoil_matrices(peer):
    for matrix in peer.subject.grad_averager._qs:
        matrix.zero_()


def node_threads(_):
    return [thread.name for thread in threading.enumerate() if thread.name == "p2psync node"]


def test_an_optimizer_opens_one_port_no_wider_than_its_dht_and_shutdown_closes_it(peers, run):
    peer = peers[0]
    peer.build("optimizer", run, grad_averager_factory=power_sgd(2))
    [(host, _)] = peer.listening()
    assert host == "127.0.0.1"
    peer.shut_down()
    assert peer.listening() == [] and peer.run(node_threads) == []
    peer.build("optimizer", run)  # its handlers are gone too


def test_loading_needs_a_running_averager(peers, run):
    peers[0].build("plain", run)
    peers[0].shut_down()
    with pytest.raises(SyncError, match="not running"):
        peers[0].load()


def test_bad_node_options_are_refused_and_leave_nothing_running(peers, run):
    with pytest.raises(TypeError, match="'port' is not an option"):
        peers[0].build("optimizer", run, node_options={"port": 7000})
    peers[1].build("plain", run)
    [(host, port)] = peers[1].listening()
    with pytest.raises(SyncError, match="the port is in use"):
        peers[0].build("optimizer", run, node_options={"listen": f"{host}:{port}"})
    assert peers[0].run(node_threads) == []


def test_a_gradient_averager_that_cannot_be_built_leaves_nothing_running(peers, run):
    with pytest.raises(TypeError, match="averager_rank"):
        peers[0].build("optimizer", run, grad_averager_factory=PowerSGDGradientAverager)
    assert peers[0].run(node_threads) == []


def build_through_hiveminds_names(peer, run):
    p2psync.hivemind.install(node_options=TUNNEL)
    from hivemind.optim.state_averager import TrainingStateAverager

    assert TrainingStateAverager is OURS["state"] and hivemind.averaging.DecentralizedAverager is OURS["plain"]
    peer.build((hivemind.Optimizer, "optimizer"), run, optimizer=ADAM)
    return type(peer.subject) is OURS["optimizer"]


def test_install_reaches_code_that_names_hiveminds_classes(make_peer, run):
    peer = make_peer()
    assert peer.run(build_through_hiveminds_names, run)
    assert peer.listening() == []


@pytest.mark.parametrize("kind", OURS)
def test_the_classes_are_hiveminds_by_name_and_descent(kind):
    assert OURS[kind].__name__ == STOCK[kind].__name__ and issubclass(OURS[kind], STOCK[kind])


def test_step_takes_hiveminds_leading_arguments():
    ours, stock = (list(inspect.signature(kind["state"].step).parameters.values())[:5] for kind in (OURS, STOCK))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in stock]


def test_an_untested_version_gets_a_warning(monkeypatch):
    monkeypatch.setattr(hivemind, "__version__", "1.2.0")
    with pytest.warns(UserWarning, match=r"tested with hivemind 1\.1\.10 and 1\.1\.12, and this is 1\.2\.0"):
        _compatibility.check_hivemind()


def test_a_missing_hook_is_named(monkeypatch):
    monkeypatch.delattr(hivemind.DHT, "_get_p2p_daemon_listen_maddr")
    with pytest.raises(ImportError, match="has no DHT._get_p2p_daemon_listen_maddr.*pip install hivemind==1.1.12"):
        _compatibility.check_hivemind()
