"""DeepSpeed on two ranks, alone and under Trainer."""

import importlib.util

import pytest

import p2psync
from tests.frameworks import trainer_peer
from tests.frameworks.peers import assert_joins, join_at
from tests.training.sides import sides_of

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="run `make setup-heavy`")


class DeepSpeedPeer(trainer_peer.TrainerPeer):
    needs_a_group = True


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    yield from sides_of(DeepSpeedPeer, tmp_path_factory)


@pytest.fixture
def pair(side):
    return side(2), side(2, "other")


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("loop", ["deepspeed", "trainer"])
def test_a_donor_that_keeps_stepping_is_joined_at_every_stage(pair, loop, stage):
    assert_joins(*pair, more=5, loop=loop, stage=stage)


@pytest.mark.parametrize(("stage", "precision"), [(0, "bf16"), (0, "fp16"), (1, "fp16"), (2, "bf16"), (3, "bf16")])
def test_master_weights_come_along_whatever_the_order_of_the_tickets(pair, stage, precision):
    joiner = {"order": -1, "give": trainer_peer.everything}
    scaling = {"initial_scale_power": 16, "loss_scale_window": 3} if precision == "fp16" else {}  # some steps overflow
    assert_joins(
        *pair, more=8, joiner=joiner, loop="deepspeed", stage=stage, **{precision: {"enabled": True, **scaling}}
    )


@pytest.mark.parametrize(
    ("stage", "ranks", "joiner", "words"),
    [
        (3, 2, {"give": trainer_peer.the_module}, "empty placeholders.*model=engine"),
        (2, 2, {"give": trainer_peer.the_module}, "master weights.*model=engine"),
        (1, 2, {"give": trainer_peer.the_module_and_optimizer}, "optimizer is DeepSpeed's.*model=engine"),
        (0, 2, {"give": trainer_peer.the_module, "bf16": {"enabled": True}}, "master weights.*model=engine"),
        (2, 2, {"order": 0}, "the state of rank . of 2, and this is rank . of 2\n.*gather_ticket"),
        (2, 2, {"stage": 3}, "ZeRO stage 2 at the peer, and 3 here"),
        (2, 1, {}, "rank 0 of 2, and this is rank 0 of 1\n.*Join on as many ranks"),
    ],
)
def test_what_would_give_the_wrong_state_is_refused_by_name(side, stage, ranks, joiner, words):
    _, [errors] = join_at(side(2), side(ranks, "other"), joiner=joiner, loop="deepspeed", stage=stage)
    for error in errors:
        assert isinstance(error, Exception)
        with pytest.raises((TypeError, p2psync.StateMismatchError), match=words):
            raise error


def test_a_plain_fetch_gives_the_model_where_it_is_whole_and_never_a_partition(side, joiner):
    donors = side(2)
    donors.start("donate", [], loop="deepspeed", stage=2)
    ticket = donors.receive()[0]
    assert joiner.fetch(ticket, include="model").state["model"]["network.0.weight"].shape == (33, 8)
    with pytest.raises(p2psync.StateMismatchError, match="is one rank's partition"):
        joiner.fetch(ticket)
    donors.tell(0)
