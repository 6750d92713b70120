"""Snapshots are whole, are taken only on request, and hold training up for no more than the copy."""

import functools
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import p2psync
from p2psync._node import api
from p2psync._store.snapshot import Snapshot
from p2psync._training import live_run
from p2psync._training.fingerprint import Fingerprint
from tests.support import assert_same, wait_until
from tests.training.runs import Box, Ema, Net, Phases, Run, assert_joins

WIDE = functools.partial(Net, 512)


class Tally(nn.Module):
    """At the end of a block, every number in it is the step."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(100_000) for _ in range(4))
        for name, size in {"small": 8, "large": 100_000, "rebound": 100_000, "quiet": 1_100_000}.items():
            self.register_buffer(name, torch.zeros(size))

    def forward(self):
        self.small.data += 1
        self.large += 1
        self.rebound = self.rebound + 1
        self.quiet.data += 1  # too large to be copied on every step

    @torch.no_grad()
    def update(self):
        for weight in self.weights:
            weight.data += 1


def numbers_in(state):
    return {value.item() for tensor in state.values() for value in tensor.aminmax()}


@pytest.mark.parametrize("upload_limit", [None, 3e6])
def test_never_torn_however_fast_the_donor_steps(keep_training, make_node, joiner, upload_limit):
    donor, model, loader = make_node(upload_limit=upload_limit), Tally(), Box(seen=[], order=np.zeros(4))
    sync = p2psync.TrainingSync(donor, model=model, extra={"loader": loader})

    def step():
        loader.state["order"] += 1
        loader.state["seen"][:] = [sync.step + 1]
        model()
        with sync.updating():
            model.update()

    steps = []
    with keep_training(step):
        for _ in range(2 if upload_limit else 15):
            wait_until(lambda: sync.step > max(steps, default=0))
            got = joiner.fetch(donor.ticket, timeout=60)
            theirs = got.state["extra"]["loader"]
            assert {*numbers_in(got.state["model"]), *theirs["order"], *theirs["seen"]} == {got.step}
            steps.append(got.step)
    assert len(set(steps)) > 1


def test_a_joiner_of_a_running_loop_has_the_state_of_one_step(keep_training, donor, joiner, make_node):
    old, new, replay = Run(donor, 0), Run(joiner, 1), Run(make_node(), 0)
    with keep_training(old.train(3).train):
        new.sync.load(donor.ticket)
    assert_same(new.state(), replay.train(new.sync.step).state())


def test_what_changes_after_a_block_is_served_as_the_block_left_it(donor, joiner):
    old, new = Run(donor, 0).train(3), Run(joiner, 1)
    at_block_end = old.state()
    old.backward()
    old.scheduler.step()
    new.sync.load(donor.ticket)
    assert_same(new.state(), at_block_end)


def test_a_buffer_that_changes_in_forward_is_served_by_an_idle_donor(donor, joiner):
    model = Tally()
    sync = p2psync.TrainingSync(donor, model=model)
    model.large += 1
    with sync.updating():
        pass
    model.large += 1
    assert numbers_in({"": joiner.fetch(donor.ticket, timeout=30).state["model"]["large"]}) == {1}


@pytest.mark.parametrize("name", ["weights.0", "quiet"])
def test_an_unannounced_change_makes_the_joiner_wait_for_the_next_block(threads, donor, joiner, name):
    model, phases = Tally(), Phases()
    sync = p2psync.TrainingSync(donor, model=model)
    tensor = model.quiet.data if name == "quiet" else model.weights[0].detach()
    tensor += 1
    fetching = threads.submit(joiner.fetch, donor.ticket, progress=phases)
    phases.wait_for(f"model.{name} changed")
    with sync.updating():
        pass
    tensor += 1
    got = fetching.result(30)
    assert got.step == 1 and numbers_in({name: got.state["model"][name]}) == {1}


@pytest.mark.parametrize("how", ["data", "fused"])
def test_a_running_loop_that_writes_outside_its_blocks_is_served_as_a_block_left_it(keep_training, donor, joiner, how):
    model = nn.ParameterList(torch.zeros(250_000) for _ in range(16))
    for weight in model:
        weight.grad = -torch.ones_like(weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=True)
    sync = p2psync.TrainingSync(donor, model=model)

    def step():
        optimizer.step() if how == "fused" else [weight.data.add_(1) for weight in model]
        with sync.updating():
            pass

    with keep_training(step):
        for _ in range(4):
            got = joiner.fetch(donor.ticket, timeout=60)
            assert numbers_in(got.state["model"]) == {got.step}


def test_a_block_that_is_due_is_waited_for_and_needs_no_fingerprint(monkeypatch, threads, donor, joiner):
    monkeypatch.setattr(live_run, "_JITTER_S", 60)
    monkeypatch.setattr(live_run, "_SOON_S", 60)
    old, new, phases = Run(donor, 0).train(2), Run(joiner, 1), Phases()
    loading = threads.submit(new.sync.load, donor.ticket, progress=phases)
    phases.wait_for("finishing a step")
    monkeypatch.setattr(Fingerprint, "first_change", lambda *_: 0)
    at_step_3 = old.train().state()
    old.train()
    assert loading.result(30).step == 3
    assert_same(new.state(), at_step_3)


def test_a_framework_may_serve_only_the_blocks_that_a_peer_awaits(threads, donor, joiner):
    sync, phases, awaited = p2psync.TrainingSync(donor, model=Net()), Phases(), []

    def step():
        (block := sync.updating()).__enter__()
        awaited.append(block.is_awaited(sync.step + 1))
        block.finish_at(sync.step + 1, jump=False, serve=awaited[-1])

    step()
    fetching = threads.submit(joiner.fetch, donor.ticket, progress=phases)
    phases.wait_for("finishing a step")
    step()
    assert fetching.result(30).step == 2 and awaited == [False, True]


@pytest.mark.parametrize("name", ["weight", "table"])
def test_a_write_that_the_sample_misses_is_not_served(monkeypatch, threads, donor, joiner, name):
    monkeypatch.setattr("p2psync._training.fingerprint._SUMS_SHARE", 0)  # as in a fast loop
    model, phases = nn.Linear(1024, 1024), Phases()
    model.register_buffer("table", torch.zeros(1100, 1024))
    sync = p2psync.TrainingSync(donor, model=model)
    for _ in range(2):
        with sync.updating():
            pass
    with torch.no_grad():
        getattr(model, name)[0, 1] = 7
    fetching = threads.submit(joiner.fetch, donor.ticket, progress=phases)
    phases.wait_for(f"model.{name} changed")
    with sync.updating():
        pass
    assert fetching.result(30).step == 3


def test_a_large_buffer_that_each_forward_rewrites_alike_is_served_by_an_idle_donor(monkeypatch, donor, joiner):
    monkeypatch.setattr("p2psync._training.fingerprint._SUMS_SHARE", 0)
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.ones(1100, 1024))
    sync = p2psync.TrainingSync(donor, model=model)
    model.mask.fill_(1)  # as DDP's broadcast does
    with sync.updating():
        pass
    model.mask.fill_(1)
    assert joiner.fetch(donor.ticket, timeout=30).step == 1


def row_of(model):
    return model.middle.weight.data[100]


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("model.middle.weight", lambda run: row_of(run.model)),
        ("optimizer.state.0.exp_avg", lambda run: run.optimizer.state[run.model.first.weight]["exp_avg"].data),
        ("extra.ema.shadows.0", lambda run: run.extra["ema"].shadows[0].data[:, 5]),
    ],
)
def test_an_idle_donor_is_served_only_while_it_has_the_blocks_values(threads, donor, joiner, name, changed):
    options = {"model": WIDE, "extra": lambda model: {"ema": Ema(model)}}
    old, new, phases = Run(donor, 0, **options).train(2), Run(joiner, 1, **options), Phases()
    changed(old).neg_()
    loading = threads.submit(new.sync.load, donor.ticket, progress=phases)
    phases.wait_for(f"{name} changed")
    changed(old).neg_()
    assert loading.result(30).step == 2
    assert_same(new.state(), old.state())


@pytest.mark.heavy
def test_a_joiner_waits_while_an_adapter_is_merged(threads, donor, joiner):
    peft = pytest.importorskip("peft")

    def adapted():
        base = nn.Sequential(nn.Linear(1024, 1024))
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]))

    old, phases = Run(donor, 0, model=adapted).train(2), Phases()
    old.model.merge_adapter()
    fetching = threads.submit(joiner.fetch, donor.ticket, progress=phases)
    phases.wait_for("base_layer.weight changed")
    old.model.unmerge_adapter()
    old.train()
    assert_same(list(fetching.result(30).state["model"].values()), list(old.model.parameters()))


def test_a_change_that_lasts_only_as_long_as_the_copy_spoils_that_copy(monkeypatch, donor, joiner, snapshots):
    old, stager = Run(donor, 0, model=WIDE).train(2), api.of(donor).stager
    gather, signs = stager.gather, iter([-1])

    def swapped_in_meanwhile(*args, **options):
        row_of(old.model).mul_(sign := next(signs, 1))
        gather(*args, **options)
        row_of(old.model).mul_(sign)

    monkeypatch.setattr(stager, "gather", swapped_in_meanwhile)
    assert_joins(old, Run(joiner, 1, model=WIDE), timeout=30)
    assert snapshots == [2, 2]


def test_an_offloaded_state_is_freed_and_still_served(donor, joiner):
    old = Run(donor, 0, model=WIDE).train(2)
    weight = old.model.middle.weight
    statistics = old.optimizer.state[weight]
    memories = [StorageWeakRef(tensor.untyped_storage()) for tensor in (weight, statistics["exp_avg"])]
    weight.data, statistics["exp_avg"] = weight.data.clone(), statistics["exp_avg"].clone()
    assert all(memory.expired() for memory in memories)
    assert_joins(old, Run(joiner, 1, model=WIDE), timeout=30)


def test_layers_added_later_are_served(donor, joiner):
    model = nn.Sequential(nn.Linear(2, 2))
    sync = p2psync.TrainingSync(donor, model=model)
    with sync.updating():
        model.append(nn.BatchNorm1d(2))
    assert list(joiner.fetch(donor.ticket).state["model"]) == list(model.state_dict())


def test_weights_swapped_in_while_paused_are_never_served(threads, donor, joiner):
    old, new, phases = Run(donor, 0).train(2), Run(joiner, 1), Phases()
    with old.sync.paused():
        old.model.middle.weight.data.neg_()
        loading = threads.submit(new.sync.load, donor.ticket, progress=phases)
        phases.wait_for("which is paused")
        old.model.middle.weight.data.neg_()
    assert loading.result(30).step == old.sync.step == 2
    assert_same(new.state(), old.state())


def test_a_lasting_change_while_paused_replaces_the_snapshot(donor, joiner, make_node):
    old = Run(donor, 0).train(2)
    Run(make_node(), 2).sync.load(donor.ticket)
    wait_until(lambda: not donor._engine.catalog.snapshots("default")[0].leases.demand(time.monotonic()))
    with old.sync.paused(), torch.inference_mode():
        old.model.middle.weight.neg_()
    assert_joins(old, Run(joiner, 1))


@pytest.mark.parametrize("kind", ["updating", "paused"])
def test_after_an_exception_no_snapshot_is_taken_until_a_block_completes(threads, donor, joiner, snapshots, kind):
    old, new, phases = Run(donor, 0).train(2), Run(joiner, 1), Phases()
    with pytest.raises(ZeroDivisionError), getattr(old.sync, kind)():
        raise ZeroDivisionError
    if kind == "updating":
        with old.sync.paused():  # evaluating does not mend half an update
            pass
    loading = threads.submit(new.sync.load, donor.ticket, progress=phases)
    phases.wait_for("since one failed")
    assert snapshots == [] and old.sync.step == 2
    old.train()
    assert loading.result(30).step == 3
    assert_same(new.state(), old.state())


class Reads(TorchDispatchMode):
    """The bytes that torch operations are given, and the names of the operations."""

    def __init__(self):
        super().__init__()
        self.bytes, self.names = 0, set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.bytes += sum(t.nbytes for t in torch.utils._pytree.tree_leaves(args) if isinstance(t, torch.Tensor))
            self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def test_a_block_reads_little_of_the_state_and_waits_for_no_value(monkeypatch, donor, snapshots):
    monkeypatch.setattr("p2psync._training.fingerprint._SUMS_SHARE", 0)  # as in a fast loop

    def model():
        net = WIDE()
        net.register_buffer("table", torch.randn(5 << 20))
        return net

    def extra(model):
        return {"ema": Ema(model), "swa": torch.optim.swa_utils.AveragedModel(model)}

    old = Run(donor, 0, model=model, extra=extra, scaler=torch.amp.GradScaler("cpu")).train(2)
    with Reads() as reads, old.sync.updating():
        pass
    assert 0 < reads.bytes < 200_000  # of 52 MB
    assert reads.names == {"_foreach_copy_", "cat"}  # and not `item`, which would wait for a GPU
    assert snapshots == []


def test_one_snapshot_serves_all_and_training_does_not_wait_for_the_network(threads, make_node, make_proxy, snapshots):
    old = Run(make_node(), 0, model=WIDE).train(2)
    first, *others = (Run(make_node(listen=None), seed, model=WIDE) for seed in (1, 2, 3))
    proxy, at_step_2 = make_proxy(old.node, freeze_at=1 << 20), old.state()
    slow = threads.submit(first.sync.load, proxy.ticket)
    wait_until(lambda: proxy.frozen)
    for new in others:
        old.train()
        assert new.sync.load(old.node.ticket).step == 2
    proxy.thaw()
    slow.result(30)
    assert snapshots == [2]
    for new in (first, *others):
        assert_same(new.state(), at_step_2)


def test_an_old_snapshot_in_flight_is_not_shared(threads, monkeypatch, donor, joiner, make_node, make_proxy):
    monkeypatch.setattr("p2psync._store.reuse.SHARED_S", 0)
    old, proxy = Run(donor, 0, model=WIDE).train(2), make_proxy(donor, freeze_at=1 << 20)
    slow = threads.submit(make_node().fetch, proxy.ticket)
    wait_until(lambda: proxy.frozen)
    old.train()
    assert joiner.fetch(donor.ticket).step == 3
    proxy.thaw()
    assert slow.result(30).step == 2


def test_a_peer_that_has_finished_a_shared_snapshot_gets_a_newer_one(threads, donor, joiner, make_node, make_proxy):
    old, proxy = Run(donor, 0, model=WIDE).train(2), make_proxy(donor, freeze_at=1 << 20)
    slow = threads.submit(make_node().fetch, proxy.ticket)
    wait_until(lambda: proxy.frozen)
    old.train()
    assert joiner.fetch(donor.ticket).step == 2
    assert joiner.fetch(donor.ticket).step == 3
    proxy.thaw()
    slow.result(30)


def test_a_second_fetch_is_not_taken_for_a_resumption_if_the_first_ones_done_is_late(monkeypatch, donor, joiner):
    monkeypatch.setattr("p2psync._fetch.line.Client.tell", lambda *_: None)
    old = Run(donor, 0)
    assert [joiner.fetch(old.train().node.ticket).step for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(("catch_up", "statistics_step"), [(True, 4), ("parameters", 2)])
def test_a_joiner_on_a_slow_link_catches_up(threads, make_node, make_proxy, joiner, catch_up, statistics_step):
    old, new = Run(make_node(upload_limit=3e6), 0, model=WIDE).train(2), Run(joiner, 1, model=WIDE)
    states, proxy = {2: old.state()}, make_proxy(old.node, freeze_at=1 << 20)
    loading = threads.submit(new.sync.load, proxy.ticket, catch_up=catch_up)
    wait_until(lambda: proxy.frozen)
    states[4] = old.train(2).state()
    proxy.thaw()
    got = loading.result(60)
    assert (new.sync.step, got.report.statistics_step) == (4, statistics_step)
    states[4]["optimizer"]["state"] = states[statistics_step]["optimizer"]["state"]
    assert_same(new.state(), states[4])


def test_training_does_not_wait_for_hashing(threads, monkeypatch, donor, joiner):
    hashing, trained, hash_chunk = threading.Event(), threading.Event(), Snapshot._hash

    def slowly(self, chunk):
        hashing.set()
        assert trained.wait(30)
        hash_chunk(self, chunk)

    monkeypatch.setattr(Snapshot, "_hash", slowly)
    old = Run(donor, 0).train()
    fetching = threads.submit(joiner.fetch, donor.ticket)
    assert hashing.wait(30)
    old.train(2)
    trained.set()
    assert fetching.result(30).step == 1


def test_a_snapshot_is_freed_once_training_has_moved_on(donor, joiner):
    old = Run(donor, 0).train()
    joiner.fetch(donor.ticket)
    old.train()
    wait_until(lambda: not donor._engine.catalog.snapshots("default"))


def test_back_to_back_blocks_do_not_starve_a_joiner(keep_training, donor, joiner):
    sync = p2psync.TrainingSync(donor, model=Net())

    def step():
        with sync.updating():
            time.sleep(0.1)

    with keep_training(step):
        wait_until(lambda: sync.step)
        assert joiner.fetch(donor.ticket, timeout=20).step >= 1


def test_a_donor_that_evaluates_for_five_stall_timeouts_still_serves(keep_training, make_node, joiner):
    old, new = Run(make_node(stall_timeout=0.5), 0), Run(joiner, 1)
    old.train(2).model.eval()
    with keep_training(torch.no_grad()(old.loss)):
        time.sleep(2.5)
        new.sync.load(old.node.ticket, timeout=30)
    assert_same(new.state(), old.state())


def test_a_joiner_waits_out_a_long_update_and_shows_it(threads, make_node):
    old, new = (Run(make_node(stall_timeout=2), seed) for seed in range(2))
    phases = Phases()
    old.backward()
    with old.sync.updating():
        loading = threads.submit(new.sync.load, old.node.ticket, progress=phases)
        phases.wait_for("which is inside an update")
        time.sleep(5)
        old.update()
    assert loading.result(30).step == 1
    assert_same(new.state(), old.state())


def test_a_donor_stuck_in_an_update_is_reported_as_such(monkeypatch, make_node):
    monkeypatch.setattr("p2psync._channel.health.BUSY_TIMEOUTS", 2)
    old, new = (Run(make_node(stall_timeout=1), seed) for seed in range(2))
    with old.sync.updating(), pytest.raises(p2psync.StalledError, match="is stuck: it is still inside an update"):
        new.sync.load(old.node.ticket)
    old.train()  # the request that was given up holds nothing up


def test_a_node_that_is_loading_serves_no_mixture(threads, make_node, joiner):
    phases, fetching = Phases(), []

    class Slow(Box):
        def load_state_dict(self, state):
            fetching.append(threads.submit(joiner.fetch, new.node.ticket, progress=phases))
            phases.wait_for("loading a state itself")

    old, new = (Run(make_node(), seed, extra=lambda model: {"slow": Slow()}) for seed in range(2))
    new.sync.load(old.train(3).node.ticket)
    assert fetching[0].result(30).version == joiner.fetch(old.node.ticket).version


def test_a_step_just_ahead_is_waited_for_and_a_distant_one_is_not(threads, monkeypatch, donor, joiner):
    old, phases = Run(donor, 0), Phases()
    fetching = threads.submit(joiner.fetch, donor.ticket, step=3, progress=phases)
    phases.wait_for("yet to reach step 3")
    old.train(5)
    assert fetching.result(30).state["scheduler"]["last_epoch"] == 3
    monkeypatch.setattr(live_run, "_SOON_S", 0.1)
    with pytest.raises(p2psync.NoStateError, match="not step 99"):
        joiner.fetch(donor.ticket, step=99)


def test_a_large_buffer_written_through_data_in_time_is_served_by_an_idle_donor(donor, joiner):
    model = Tally()
    sync = p2psync.TrainingSync(donor, model=model)
    with sync.updating():
        model.quiet.data += 1
    assert numbers_in({"": joiner.fetch(donor.ticket, timeout=30).state["model"]["quiet"]}) == {1}


def test_a_snapshot_that_was_found_torn_is_not_offered_later(threads, donor, joiner):
    model, phases = Tally(), Phases()
    sync = p2psync.TrainingSync(donor, model=model)
    model.quiet.data += 1
    fetching = threads.submit(joiner.fetch, donor.ticket, step=0, progress=phases, timeout=20)
    phases.wait_for("model.quiet changed")
    with sync.updating():
        pass
    with pytest.raises(p2psync.NoStateError, match="not step 0"):
        fetching.result()
