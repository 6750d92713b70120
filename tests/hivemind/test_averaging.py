"""Averaging rounds over lanes give what hivemind's own give, whatever the options and whoever fails."""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import threading
import time
import types
from unittest import mock

import hivemind
import psutil
import pytest
import torch
import uvloop
from hivemind.averaging.control import AveragingStage
from hivemind.averaging.key_manager import GroupKeyManager
from hivemind.compression import Float16Compression, NoCompression, ScaledFloat16Compression, SizeAdaptiveCompression
from hivemind.utils import MPFuture

from p2psync.hivemind._averaging.parent_rpc import ParentRpc
from tests.hivemind.peer import OURS, STOCK, power_sgd, random_tensors
from tests.hivemind.process import PeerProcess
from tests.support import wait_until

MIXED = [
    ((700, 1001), torch.float32),
    ((3,), torch.float32),
    ((), torch.float32),
    ((0,), torch.float32),
    ((300, 1001), torch.bfloat16),
    ((50_001,), torch.float16),
    ((150_001,), torch.float64),
]
FLOAT32 = [((700, 1001), torch.float32), ((5,), torch.float32), ((40_000,), torch.float32)]
LARGE = [((6 << 20,), torch.float32)]
SLOW = {"upload_limit": 10e6}  # a round of LARGE takes three seconds


@pytest.fixture(scope="module")
def _more(_swarm):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(PeerProcess(_swarm[0].addresses()))) for _ in range(2)]


@pytest.fixture
def five(peers, _more):
    yield peers + _more
    for peer in _more:
        peer.reset()


def tensors_of(specs, seed):
    return [random_tensors([shape], 100 * seed + n, dtype)[0] for n, (shape, dtype) in enumerate(specs)]


def build(peer, run, size, seed, specs, stock=False, **options):
    options = {"target_group_size": size, "min_group_size": size, "min_matchmaking_time": 2, **options}
    if stock:
        options.pop("node_options", None)
    kind = (STOCK if stock else OURS)["plain"]
    peer.subject = peer.averager = kind(
        tensors_of(specs, seed), peer.dht, prefix=run, request_timeout=1, start=True, **options
    )
    peer.built.append(peer.subject)


def form(group, run, specs, each=None, **options):
    for seed, (peer, own) in enumerate(zip(group, each or [{}] * len(group), strict=True)):
        peer.run(build, run, len(group), seed, specs, **options | own)


def values(peer):
    with peer.averager.get_tensors() as tensors:
        return [tensor.double().numpy().copy() for tensor in tensors]


def step(peer, **options):
    gathered = peer.averager.step(gather=peer.id(), timeout=60, **options)
    assert all(str(member) == told for member, told in gathered.items())
    return values(peer)


def average(group, weights=None):
    calls = [peer.begin(step, weight=w) for peer, w in zip(group, weights or [None] * len(group), strict=True)]
    return [[torch.from_numpy(array) for array in call.result()] for call in calls]


def reference(specs, weights, seeds=None):
    states = [tensors_of(specs, seed) for seed in seeds or range(len(weights))]
    return [
        sum(w * t.double() for w, t in zip(weights, column, strict=True)) / sum(weights)
        for column in zip(*states, strict=True)
    ]


def assert_near(got, want, specs, ulps=4):
    """Values are of the order of one, and so are the errors' units."""
    for one, other, (_, dtype) in zip(got, want, specs, strict=True):
        tolerance = ulps * torch.finfo(dtype).eps
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance)


def assert_on_lanes(group, path="direct"):
    for peer in group:
        assert "peers over lanes in" in peer.log("INFO") and path in peer.log("INFO")
        assert not peer.log("WARNING", "ERROR")


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_the_mean_matches_stock_hivemind_and_float64(five, run, size):
    group, weights = five[:size], [1, 2.5, 0.125, 40, 7][:size]
    form(group, f"{run}stock", MIXED, stock=True)
    stock = average(group, weights)
    form(group, run, MIXED)
    ours = average(group, weights)
    assert_on_lanes(group)
    for mine, theirs in zip(ours, stock, strict=True):
        assert_near(mine, reference(MIXED, weights), MIXED)
        as_stock_sums = [(shape, torch.float32 if dtype == torch.float64 else dtype) for shape, dtype in MIXED]
        assert_near(mine, theirs, as_stock_sums)
        assert all(map(torch.equal, mine, ours[0]))  # which stock peers are not


@pytest.mark.parametrize(
    ("each", "weights"),
    [
        ([{}, {}, {}], [0, 1, 3]),
        ([{"auxiliary": True}, {}, {}], [None, 1, 3]),
        ([{"client_mode": True}, {}, {}], [2, 1, 3]),
        ([{"client_mode": True}, {"client_mode": True}, {}], [2, 1, 3]),
        ([{"averaging_alpha": 0.25}, {"averaging_alpha": 0.5}, {}], [2, 1, 3]),
        ([{"bandwidth": 0}, {"bandwidth": 100}, {"bandwidth": 30}], [2, 1, 3]),
        ([{"part_size_bytes": 6 << 20}] * 3, [2, 1, 3]),
        ([{"compression": Float16Compression()}] * 3, [2, 0, 3]),
        ([{"compression": ScaledFloat16Compression(), "averaging_alpha": 0.5}] * 3, [2, 1, 3]),
        ([{"compression": SizeAdaptiveCompression(1000, NoCompression(), Float16Compression())}] * 3, [2, 1, 3]),
    ],
    ids=["zero weight", "auxiliary", "client", "clients", "alpha", "bandwidths", "parts", "fp16", "scaled", "adaptive"],
)
def test_hiveminds_options_have_the_same_effect(peers, run, each, weights):
    specs = [*FLOAT32, ((1_500_000,), torch.float32)] if "part_size_bytes" in each[0] else FLOAT32
    form(peers, f"{run}stock", specs, each, stock=True)
    stock = average(peers, weights)
    form(peers, run, specs, each)
    ours = average(peers, weights)
    assert_on_lanes(peers[:1])
    # With a codec, which member reduces a part decides whose values are spared its rounding.
    rounding = [(shape, torch.float16) for shape, _ in specs] if "compression" in each[0] else specs
    mean = reference(specs, [weight or 0 for weight in weights])
    for seed, (mine, theirs, options) in enumerate(zip(ours, stock, each, strict=True)):
        alpha = options.get("averaging_alpha", 1)
        moved = [own.double().lerp(to, alpha) for own, to in zip(tensors_of(specs, seed), mean, strict=True)]
        assert_near(mine, theirs, rounding)
        assert_near(mine, moved, rounding)
    if "compression" in each[0]:
        assert not torch.allclose(ours[0][0], ours[1][0], rtol=0, atol=1e-5)  # the codec was really used


@pytest.mark.parametrize("odd_one", [{"stock": True}, {"stock": True, "client_mode": True}])
def test_a_group_with_a_stock_member_gives_the_same_result(peers, run, odd_one):
    form(peers, run, FLOAT32, [odd_one, {}, {}])
    for result in average(peers, [1, 2, 3]):
        assert_near(result, reference(FLOAT32, [1, 2, 3]), FLOAT32)
    assert "over lanes" not in peers[1].log()


def add_an_option(peer, run):
    kind = OURS["plain"]
    peer.subject = peer.averager = kind(
        tensors_of(FLOAT32, 0), peer.dht, prefix=run, target_group_size=2, request_timeout=1, start=False
    )
    peer.averager.allreduce_kwargs["prefetch"] = 4
    peer.averager.run_in_background()
    peer.built.append(peer.averager)


def test_a_member_that_cannot_use_lanes_takes_its_group_to_the_slow_path(peers, run):
    peers[0].run(add_an_option, run)
    peers[1].run(build, run, 2, 1, FLOAT32)
    for result in average(peers[:2]):
        assert_near(result, reference(FLOAT32, [1, 1]), FLOAT32)


def test_without_any_weight_the_tensors_stay_as_they_are(peers, run):
    form(peers[:2], run, FLOAT32)
    for seed, result in enumerate(average(peers[:2], [0, 0])):
        assert_near(result, tensors_of_as_double(FLOAT32, seed), FLOAT32, ulps=0)


def tensors_of_as_double(specs, seed):
    return [tensor.double() for tensor in tensors_of(specs, seed)]


def test_peers_without_ports_average_through_libp2p(peers, run):
    form(peers, run, FLOAT32, node_options={"listen": None})
    for result in average(peers):
        assert_near(result, reference(FLOAT32, [1, 1, 1]), FLOAT32)
    assert_on_lanes(peers, "tunnel")


def connections(_):
    return [c for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_ESTABLISHED]


def test_lanes_carry_over_to_the_next_round(peers, run):
    form(peers[:2], run, FLOAT32)
    average(peers[:2])
    before = set(peers[0].run(connections))
    average(peers[:2])
    assert before & set(peers[0].run(connections))


def when_midway(peer, action, *args, share=1 / 3):
    """Run `action` once that share of this peer's values has been averaged."""
    [tensor], [original] = peer.averager._averaged_tensors, [peer.averager._averaged_tensors[0][::4096].clone()]

    def watch():
        wait_until(lambda: (tensor[::4096] != original).float().mean() > share, 60)
        action(*args)

    threading.Thread(target=watch, daemon=True).start()


def cut_every_connection():
    for connection in connections(None):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as sock:
            sock.shutdown(socket.SHUT_RDWR)


def count_cuts_midway(peer):
    peer.cuts = 0

    def cut_twice():
        for _ in range(2):
            peer.cuts += len(connections(None))
            cut_every_connection()
            time.sleep(0.7)

    when_midway(peer, cut_twice)


def cuts(peer):
    return peer.cuts


@pytest.mark.parametrize("compression", [NoCompression(), Float16Compression()], ids=["exact", "fp16"])
def test_lanes_that_drop_midway_lose_nothing(peers, run, compression):
    form(peers, run, LARGE, node_options=SLOW, compression=compression)
    peers[0].run(count_cuts_midway)
    rounding = [(None, torch.float32 if isinstance(compression, NoCompression) else torch.float16)]
    for result in average(peers, [1, 2, 3]):
        assert_near(result, reference(LARGE, [1, 2, 3]), rounding)
    assert peers[0].run(cuts) >= 4
    assert_on_lanes(peers)


def signal_self_midway(peer, number, share):
    when_midway(peer, os.killpg, 0, number, share=share)


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGKILL, {}),
        (signal.SIGSTOP, {"next_chunk_timeout": 2}),
        (signal.SIGKILL, {"stock": True, "next_chunk_timeout": 3}),
    ],
    ids=["killed", "frozen", "killed among stock peers"],
)
def test_a_member_that_fails_midway_costs_only_its_own_part(peers, make_peer, run, number, options):
    """Each value ends as the mean of all, or of the survivors, or untouched if the failed member had to reduce it."""
    specs = [((24 << 20,), torch.float32)] if "stock" in options else LARGE
    [of_all], [of_survivors] = reference(specs, [1, 2, 3]), reference(specs, [1, 2])  # slow, so before any timeout runs
    group = [*peers[:2], make_peer(peers[0].addresses())]
    # The shares of the three kinds depend on when the signal lands, so the round is made long.
    form(group, run, specs, node_options={"upload_limit": 4e6}, **options)
    failing = group[2].id()
    group[2].run(signal_self_midway, number, 1 / 3 if "stock" in options else 1 / 6)  # our shares all go first
    group[2].begin(step, weight=3)
    for seed, [result] in enumerate(average(group[:2], [1, 2])):
        [own] = tensors_of_as_double(specs, seed)
        kinds = [torch.isclose(result, kind, rtol=0, atol=2e-6) for kind in (of_all, of_survivors, own)]
        assert (kinds[0] | kinds[1] | kinds[2]).all()
        shares = [kind.float().mean() for kind in kinds]
        assert shares[0] > 0.1 and shares[2] < 0.35
        if "stock" not in options:
            assert shares[1] > 0.02 and shares[2] > 0.02
            assert f"peer {failing} left" in group[seed].log("WARNING")


def begin_step(peer, **options):
    peer.control = peer.averager.step(wait=False, timeout=60, **options)


def await_group(peer):
    wait_until(lambda: peer.control.stage == AveragingStage.AWAITING_TRIGGER)


def trigger(peer, weight):
    peer.control.weight = weight
    peer.control.allow_allreduce()


def outcome(peer):
    peer.control.result(60)
    return values(peer)


def is_done(peer):
    return peer.control.done()


def cancel(peer):
    assert peer.control.cancel()


def gather_untriggered(group):
    for peer in group:
        peer.run(begin_step, require_trigger=True, allow_retries=False)
    for peer in group:
        peer.run(await_group)


def test_a_round_waits_for_the_last_trigger(peers, run):
    form(peers, run, FLOAT32, node_options={"stall_timeout": 1.5})
    gather_untriggered(peers)
    for peer, weight in zip(peers[:2], [1, 2], strict=True):
        peer.run(trigger, weight)
    time.sleep(4)  # beyond every timeout that applies to a peer that is silent
    assert not any(peer.run(is_done) for peer in peers)
    peers[2].run(trigger, 3)
    for peer in peers:
        assert_near(map(torch.from_numpy, peer.run(outcome)), reference(FLOAT32, [1, 2, 3]), FLOAT32)
    assert_on_lanes(peers)


def test_the_others_go_on_without_a_member_that_cancels(peers, run):
    form(peers, run, LARGE)
    gather_untriggered(peers)
    peers[2].run(cancel)
    peers[2].run(begin_step)  # for a later round, which is no reason to wait for this one
    for peer, weight in zip(peers[:2], [1, 2], strict=True):
        peer.run(trigger, weight)
    [of_survivors] = reference(LARGE, [1, 2])
    for seed, peer in enumerate(peers[:2]):
        [result], [own] = map(torch.from_numpy, peer.run(outcome)), tensors_of_as_double(LARGE, seed)
        averaged = torch.isclose(result, of_survivors, rtol=0, atol=2e-6)
        assert (averaged | (result == own)).all() and 0.6 < averaged.float().mean() < 0.7
        assert "has left the round" in peer.log("WARNING")
    peers[2].run(cancel)


def cancel_slowly(peer):
    """As a trainer that loses its core between waking the averager and marking the step."""
    mark = MPFuture.cancel

    def late(future):
        if future is peer.control:
            time.sleep(0.5)
        return mark(future)

    with mock.patch.object(MPFuture, "cancel", late):
        cancel(peer)


def await_search(peer):
    wait_until(lambda: peer.control.stage == AveragingStage.LOOKING_FOR_GROUP)


def test_a_cancelled_search_does_not_take_the_next_rounds_group(peers, run):
    form(peers[:2], run, FLOAT32)
    peers[0].run(begin_step, require_trigger=True)
    peers[0].run(await_search)
    peers[0].run(cancel_slowly)
    for result in average(peers[:2]):
        assert_near(result, reference(FLOAT32, [1, 1]), FLOAT32)


def build_collecting(peer, *arguments):
    """Its child collects garbage while it waits for the DHT to take its name off the list."""
    declare = GroupKeyManager.declare_averager

    async def collecting(self, *args, looking_for_group=True, **kwargs):
        if not looking_for_group:
            for _ in range(5):  # by when hivemind's step has ended
                await asyncio.sleep(0)
            asyncio.get_running_loop().call_soon(gc.collect)
        return await declare(self, *args, looking_for_group=looking_for_group, **kwargs)

    with mock.patch.object(GroupKeyManager, "declare_averager", collecting):
        build(peer, *arguments)


def await_listing(peer):
    keys = GroupKeyManager(peer.dht, peer.averager.prefix, "", 2)
    wait_until(lambda: peer.dht.get(keys.current_key, latest=True))


def test_a_cancelled_search_is_not_collected_before_it_has_cleaned_up(peers, run):
    peers[0].run(build_collecting, run, 2, 0, FLOAT32)
    peers[1].run(build, run, 2, 1, FLOAT32)
    peers[0].run(begin_step, require_trigger=True)
    peers[0].run(await_listing)
    peers[0].run(cancel)
    for result in average(peers[:2]):
        assert_near(result, reference(FLOAT32, [1, 1]), FLOAT32)


def test_a_leader_leaves_the_closing_to_its_follower():
    """The daemon may drop the end of a stream that its sender closes, and the follower would miss the round."""

    async def lead(*_):
        yield "the group"

    async def follow():
        answers = OURS["plain"].rpc_join_group(leader, None, None)
        assert await anext(answers) == "the group"
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(answers), 0.01)

    leader = mock.Mock(spec=OURS["plain"], _matchmaking=mock.Mock(rpc_join_group=lead))
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(follow())


def step_and_shut_down(peer):
    step(peer)
    peer.shut_down()


def test_a_reducer_that_shuts_down_still_delivers_its_answers(peers, run):
    specs = [((1 << 20,), torch.float32)]
    form(peers[:2], run, specs, [{"node_options": {"upload_limit": 1e6}, "shutdown_timeout": 1}, {"client_mode": True}])
    leaving = peers[0].begin(step_and_shut_down)
    assert_near(map(torch.from_numpy, peers[1].run(step)), reference(specs, [1, 1]), specs)
    leaving.result()


def time_out(peer):
    with pytest.raises(hivemind.averaging.matchmaking.MatchmakingException):
        peer.averager.step(timeout=60, allow_retries=False)
    before = values(peer)
    time.sleep(1)
    return (before[0] == values(peer)[0]).all()


def test_allreduce_timeout_ends_a_round_and_all_its_writes(peers, run):
    form(peers[:2], run, LARGE, [{"allreduce_timeout": 2}, {}], node_options={"upload_limit": 5e6})
    other = peers[1].begin(step, allow_retries=False)
    assert peers[0].run(time_out)
    other.exception()  # however its round ends, the next test must not find it running


def train(peer, epochs, seed):
    """Both peers make the same number of batches in each epoch only by luck, so the gradients do not depend on it."""
    gradients = random_tensors([parameter.shape for parameter in peer.parameters], seed)
    while peer.subject.local_epoch < epochs:
        for parameter, gradient in zip(peer.parameters, gradients, strict=True):
            parameter.grad = gradient.clone()
        peer.subject.step()
        time.sleep(0.05)
    peer.averager.step(wait_for_delayed_updates=True)
    return [parameter.tolist() for parameter in peer.parameters]


@pytest.mark.parametrize(
    ("options", "stock"),
    [({}, False), ({"grad_averager_factory": power_sgd(2)}, False), ({"grad_averager_factory": power_sgd(2)}, True)],
    ids=["gradients", "PowerSGD", "PowerSGD with a stock peer"],
)
def test_an_optimizer_averages_its_gradients_and_its_state(peers, run, options, stock):
    options = {"target_batch_size": 60, "delay_state_averaging": False, "verbose": True, **options}
    for seed, peer in enumerate(peers[:2]):
        peer.build("optimizer", run, stock=stock and seed == 0, **options)
    first, second = (call.result() for call in [peer.begin(train, 2, seed) for seed, peer in enumerate(peers[:2])])
    for one, other in zip(first, second, strict=True):
        torch.testing.assert_close(torch.tensor(one), torch.tensor(other))
    assert "Averaged gradients with 2 peers" in peers[1].log()
    for averager in ("grad", "state"):
        assert (f"of {run}_{averager}_averager with 2 peers over lanes" in peers[1].log()) != stock


def power_sgd_round(peer, run, stock, seed):
    from p2psync.hivemind._gradients import build_adopted

    parameters = [torch.nn.Parameter(tensor) for tensor in tensors_of(FLOAT32, 9)]
    options = {"parameters": parameters, "dht": peer.dht, "prefix": run, "target_group_size": 2, "start": True}
    torch.manual_seed(0)  # for the matrices
    averager = power_sgd(4)(**options) if stock else build_adopted(power_sgd(4), {}, **options)
    peer.built.append(averager)
    for parameter, gradient in zip(parameters, tensors_of(FLOAT32, seed), strict=True):
        parameter.grad = gradient
    averager.accumulate_grads_(batch_size=1 + seed)
    averager.step(timeout=60)
    return [tensor.numpy().copy() for tensor in (*averager._averaged_tensors, *averager._qs)]


def test_power_sgd_gives_what_it_gives_in_stock_hivemind(peers, run):
    stock, ours = (
        [call.result() for call in [p.begin(power_sgd_round, f"{run}{s}", s, n) for n, p in enumerate(peers[:2])]]
        for s in (True, False)
    )
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    assert_on_lanes(peers[:2])


def test_long_messages_pass_between_the_child_and_the_trainer():
    async def call_twice():
        return [await rpc.call("double", bytes(8 << 20)) for _ in range(2)]

    with contextlib.closing(ParentRpc({})) as rpc, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        rpc.serve(types.SimpleNamespace(double=lambda data: data * 2))
        assert runner.run(call_twice()) == [(bytes(16 << 20), None)] * 2
