"""State on a GPU goes through the stager in both directions, and never into hivemind's forked children."""

import pytest
import torch

from tests.hivemind.peer import OURS, digest, random_tensors
from tests.staging import fixtures
from tests.staging.fixtures import real_gpu  # noqa: F401

SHAPES = [(601, 701), (703,)]


def use_fake_driver(peer):
    peer.driver = fixtures.simulate()


def build(peer, run, seed, offloaded):
    """Nothing here computes on the GPU, which the fake cannot."""

    def on_gpu(seed):
        return [tensor.to(fixtures.last_gpu()) for tensor in random_tensors(SHAPES, seed)]

    peer.parameters = [torch.nn.Parameter(tensor) for tensor in on_gpu(seed)]
    if offloaded:
        options = {"params": peer.parameters, "optimizer": torch.optim.Adam, "offload_optimizer": True}
    else:
        optimizer = torch.optim.Adam(peer.parameters)
        for parameter, first, second in zip(peer.parameters, on_gpu(seed + 1), on_gpu(seed + 2), strict=True):
            optimizer.state[parameter] = {"step": torch.tensor(float(seed)), "exp_avg": first, "exp_avg_sq": second}
        options = {"optimizer": optimizer, "extra_tensors": on_gpu(seed + 3)[1:]}
    peer.subject = peer.averager = OURS["state"](
        dht=peer.dht, prefix=run, min_matchmaking_time=4, target_group_size=2, start=True, **options
    )
    peer.built.append(peer.subject)


def watch_torchs_copies(peer):
    peer.copies = []

    def watched(name, original):
        def method(*args, **options):
            result = original(*args, **options)
            ends = [end for end in (*args, result) if isinstance(end, torch.Tensor) and tuple(end.shape) in SHAPES]
            if len({end.device for end in ends}) > 1:
                peer.copies.append(name)
            return result

        return method

    for name in ("cpu", "copy_", "to"):
        setattr(torch.Tensor, name, watched(name, getattr(torch.Tensor, name)))


def forget_copies(peer):
    copies, peer.copies = peer.copies, []
    return copies


def contents(peer):
    averager = peer.averager
    statistics = [value for p in averager._local_tensors() for _, value in sorted(state_of(averager, p).items())]
    tensors = [*peer.parameters, *averager.extra_tensors, *statistics, *averager._averaged_tensors]
    return [digest(tensor.cpu()) for tensor in tensors]


def state_of(averager, parameter):
    return averager.optimizer.state.get(parameter, {})


def pinned_bytes(peer):
    return peer.averager._endpoint.core.stager.pinned_bytes


def health(peer):
    return peer.averager.is_alive(), peer.driver.complaints if hasattr(peer, "driver") else []


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu_peers(request, peers, make_peer):
    if request.param == "real":
        request.getfixturevalue("real_gpu")
    pair = [make_peer(peers[0].addresses()) for _ in range(2)]
    for peer in pair:
        if request.param == "fake":
            peer.run(use_fake_driver)
        peer.run(watch_torchs_copies)
    return pair


def test_gpu_state_is_staged_to_and_from_our_peers_and_stock_ones(gpu_peers, peers, run):
    (donor, joiner), stock = gpu_peers, peers[0]

    def load_by_the_stager_alone(receiver):
        receiver.await_donors(1)
        for peer in gpu_peers:
            peer.run(forget_copies)
        receiver.load()
        assert [peer.run(forget_copies) for peer in gpu_peers] == [[], []]
        assert receiver.run(contents) == donor.run(contents)
        assert [peer.run(health) for peer in gpu_peers] == [(True, [])] * 2

    for offloaded in (True, False):
        prefix = f"{run}{offloaded}"
        donor.run(build, prefix, 10, offloaded)
        joiner.run(build, prefix, 20, offloaded)
        joiner.set(allow_state_sharing=False)
        load_by_the_stager_alone(joiner)
        assert joiner.run(pinned_bytes) > 0
    assert donor.run(pinned_bytes) > 0
    assert "copy_" in donor.run(copy_as_stock_does)  # the watch can see such a copy

    # To a stock peer, through the donor's forked child. Then from that peer, on the slow path.
    stock.build("state", prefix, stock=True, shapes=SHAPES, extras=SHAPES[1:], allow_state_sharing=False)
    load_by_the_stager_alone(stock)
    donor.set(allow_state_sharing=False)
    stock.set(allow_state_sharing=True, state_sharing_priority=1)
    joiner.shut_down()
    joiner.run(build, prefix, 30, False)
    joiner.await_donors(1, priority=1)
    load_by_the_stager_alone(joiner)
    assert "slow path" in joiner.log()


def copy_as_stock_does(peer):
    peer.averager._averaged_tensors[0].copy_(peer.parameters[0].detach())
    return forget_copies(peer)
