"""Members in plain loops, over real sockets."""

import logging
import time

import pytest
import torch

import p2psync
from p2psync._training.averaging.messages import JOINING
from p2psync._training.averaging.method import Method
from tests.averaging.members import Trainee, batch, finish, new_model
from tests.support import assert_same, wait_until

pytestmark = pytest.mark.heavy


def said(caplog, words):
    return sum(words in record.getMessage() for record in caplog.records)


def test_two_members_learn_from_each_other_and_end_with_the_same_bits(trainee, caplog):
    caplog.set_level(logging.INFO, "p2psync")
    teacher = trainee()
    idler, before = trainee(teacher), teacher.loss()
    idler.optimizer.param_groups[0]["lr"] = 0.0
    assert (teacher.sync.member, idler.sync.member, idler.sync.last_round) == (0, 1, None)
    teacher.start(), idler.start()
    idler.await_rounds(teacher, idler, count=10)
    wait_until(lambda: teacher.sync.step > 150)
    idler.stop()
    assert idler.loss() < before / 4
    totals = idler.sync.last_round.totals
    assert min(totals.sent_bytes, totals.received_bytes, totals.own_rounds, totals.held_seconds) > 0
    finish(teacher, idler)
    assert said(caplog, "merged members 0, 1") >= 2
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_lossless_rounds_at_rate_one_give_the_plain_mean(trainee):
    one = trainee(average=p2psync.Averaging(lossless=True, outer_rate=1), model=torch.nn.Linear(32, 4))
    other, start = trainee(one, model=torch.nn.Linear(32, 4)), one.model.weight.detach().clone()
    for each in (one, other):
        each.optimizer.param_groups[0]["lr"] = 0.0
        each.start()
    one.await_rounds(one, other)
    for each, change in ((one, 1.0), (other, 3.0)):
        each.jobs.append(lambda each=each, change=change: each.model.weight.data.add_(change))
    wait_until(lambda: not (one.jobs or other.jobs))
    one.await_rounds(one, other)
    finish(one, other)
    torch.testing.assert_close(one.model.weight.detach(), start + 2)


def test_a_member_alone_trains_exactly_as_without_averaging(trainee, caplog):
    class Seeded(Trainee):
        def seed(self):
            return self.sync.step

        def step(self):
            inputs, targets = batch(self.sync.step)
            torch.nn.functional.mse_loss(self.model(inputs), targets).backward()
            with self.sync.updating():
                self.optimizer.step()

    alone, plain = trainee(kind=Seeded), trainee(kind=Seeded, average=False)
    plain.model.load_state_dict(alone.model.state_dict())
    for _ in range(10):
        alone.step(), plain.step()
    alone.sync.finish()
    assert_same(alone.model.state_dict(), plain.model.state_dict())
    assert alone.sync.run_step == plain.sync.run_step == 10
    assert said(caplog, "has finished alone")


def test_members_of_unequal_speed_share_rounds_and_one_clock(trainee):
    fast = trainee().start()
    slow = trainee(fast, pause=0.05).start()
    slow.await_rounds(fast, slow, count=8)
    fast.stop()
    wait_until(lambda: slow.sync.run_step >= fast.sync.step - 1 or slow.error)
    assert slow.sync.step < fast.sync.step == fast.sync.run_step
    finish(fast, slow)


def test_a_newcomer_takes_the_groups_weights_and_never_gives_its_own(trainee):
    founder = trainee().start()
    second = trainee(founder).start()
    wait_until(lambda: founder.sync.step > 150)
    wild = new_model()
    torch.nn.init.constant_(wild[0].weight, 1000.0)
    third = trainee(second, model=wild)
    assert third.loss() < 0.3
    third.start().await_rounds(founder, second, third)
    finish(founder, second, third)
    assert founder.model[0].weight.abs().max() < 10


def test_the_founder_may_go_and_every_live_member_is_in_the_rounds(trainee, caplog):
    members = [trainee().start()]
    members += [trainee(members[0]).start() for _ in range(2)]
    for _ in range(2):
        members[-1].await_rounds(*members, count=5)
        gone = members.pop(0)
        gone.stop(), gone.node.close()
        members.append(trainee(members[-1]).start())
    members[0].await_rounds(*members, count=5)
    assert [each.sync.member for each in members] == [2, 3, 4]
    finish(*members)
    assert not said(caplog, "fetches their state")


def test_a_member_that_is_left_alone_says_so_and_can_be_joined(trainee, caplog):
    founder = trainee().start()
    second = trainee(founder).start()
    second.await_rounds(founder, second)
    founder.stop(), founder.node.close()
    wait_until(lambda: said(caplog, "is alone now"))
    third = trainee(second).start()
    third.await_rounds(second, third)
    assert third.sync.member == 2
    finish(second, third)


def test_a_member_that_stops_stepping_holds_up_no_round_and_is_taken_back(trainee):
    one = trainee().start()
    other = trainee(one).start()
    other.await_rounds(one, other)
    one.stop()
    other.await_rounds(other, count=5)
    one.start().await_rounds(one, other)
    finish(one, other)


def test_weights_that_are_not_finite_stay_out(trainee, caplog):
    sound = trainee().start()
    spoilt = trainee(sound).start()
    spoilt.await_rounds(sound, spoilt)
    spoilt.jobs.append(lambda: spoilt.model[2].weight.data.fill_(float("nan")))
    wait_until(lambda: said(caplog, "not finite"))
    sound.await_rounds(sound)
    assert said(caplog, "not finite") == 1
    finish(sound, spoilt)


@pytest.mark.parametrize("which", [0, 1])
def test_buffers_that_are_not_finite_stay_out_of_the_final_model(trainee, which):
    members = [trainee().start()]
    members.append(trainee(members[0]).start())
    members[1].await_rounds(*members)
    members[which].stop()
    members[which].model[1].running_var.fill_(float("nan"))
    finish(*members)


def test_weights_that_are_swapped_in_during_a_pause_stay_out(trainee):
    class Swapping(Trainee):
        def step(self):
            super().step()
            with self.sync.paused():
                kept = self.model[2].bias.detach().clone()
                self.model[2].bias.data.fill_(1e6)
                time.sleep(0.02)
                self.model[2].bias.data.copy_(kept)

    plain = trainee()
    swapping, seen = trainee(plain, kind=Swapping, pause=0.05), []
    plain.model.register_forward_pre_hook(lambda model, _: seen.append(model[2].bias.abs().max().item()))
    plain.start(), swapping.start()
    plain.await_rounds(plain, swapping, count=8)
    assert max(seen) < 10


def test_the_others_hear_at_which_step_a_member_has_ended(trainee):
    early = trainee().start()
    late = trainee(early).start()
    early.await_rounds(early, late)
    early.stop()
    early.sync.step = 1_000_000
    with pytest.raises(p2psync.StalledError):
        early.sync.finish(timeout=0)
    wait_until(lambda: late.sync.run_step >= 1_000_000)
    finish(early, late)


def test_a_founder_whose_training_hangs_does_not_hold_up_the_end(trainee, monkeypatch):
    hung = trainee().start()
    others = [trainee(hung).start() for _ in range(2)]
    hung.await_rounds(hung, *others)
    hung.stop()
    monkeypatch.setattr("p2psync._training.averaging.member._IDLE_TIMEOUTS", 0.05)
    finish(*others)


def test_a_member_that_was_given_up_is_waited_for_again_once_it_steps(trainee, monkeypatch):
    one = trainee().start()
    other = trainee(one)
    with monkeypatch.context() as patch:
        patch.setattr("p2psync._training.averaging.member._IDLE_TIMEOUTS", 0.01)
        wait_until(lambda: other.sync._run._member.rounds.status.stage == JOINING)
    other.start().await_rounds(one, other)
    finish(one, other)


def test_a_member_whose_shared_state_differs_mends_itself(trainee, caplog, monkeypatch):
    faulty = trainee().start()
    others = [trainee(faulty).start() for _ in range(2)]
    faulty.await_rounds(faulty, *others)
    merge, flips = Method.merge, [1.0]

    def flipping(self, *arguments):
        if flips and self is faulty.sync._run._member.shared.method:
            self.shared[7] += flips.pop()
        return merge(self, *arguments)

    monkeypatch.setattr(Method, "merge", flipping)
    wait_until(lambda: said(caplog, "differs from the others'"))
    faulty.await_rounds(faulty, *others, count=10)
    assert said(caplog, "fetches their state") == 1
    finish(faulty, *others)


def test_members_on_the_same_batches_are_told(trainee, caplog):
    class Unseeded(Trainee):
        def seed(self):
            return self.sync.step

    one = trainee(kind=Unseeded).start()
    wait_until(lambda: one.sync.step > 10)
    trainee(one, kind=Unseeded).start()
    wait_until(lambda: said(caplog, "train on the same batches") == 2)


def test_only_what_is_trained_travels_in_rounds(trainee):
    def adapted():
        return torch.nn.Sequential(
            torch.nn.Linear(32, 2048).requires_grad_(False),
            torch.nn.Linear(2048, 8).requires_grad_(False),
            torch.nn.Linear(8, 4),
        )

    one = trainee(model=adapted(), average=p2psync.Averaging(lossless=True)).start()
    other = trainee(one, model=adapted()).start()
    other.await_rounds(one, other)
    finish(one, other)
    totals = other.sync.last_round.totals
    assert totals.sent_bytes / totals.own_rounds < 4 * 36 + 32
    other.model[0].requires_grad_(True)
    other.step()  # it has finished, and may do as it likes


def test_unfreezing_a_parameter_is_refused(trainee):
    model = new_model()
    model[0].requires_grad_(False)
    member = trainee(model=model)
    model[0].requires_grad_(True)
    with pytest.raises(p2psync.SyncError, match="has been unfrozen"):
        member.step()


@pytest.mark.parametrize(
    ("theirs", "ours", "words"),
    [(False, True, "does not average"), (True, p2psync.Averaging(lossless=True), "asks for Averaging")],
)
def test_a_peer_that_averages_otherwise_is_refused_before_anything_changes(trainee, theirs, ours, words):
    peer, joiner = trainee(average=theirs), trainee(average=ours)
    before = {name: tensor.clone() for name, tensor in joiner.model.state_dict().items()}
    with pytest.raises(p2psync.StateMismatchError, match=words):
        joiner.sync.load(peer.node.ticket)
    assert_same(dict(joiner.model.state_dict()), before)


def test_finish_waits_for_the_others_and_can_be_called_again(trainee):
    early = trainee().start()
    late = trainee(early).start()
    early.await_rounds(early, late)
    early.stop()
    with pytest.raises(p2psync.StalledError, match="waiting for the other members"):
        early.sync.finish(timeout=0.2)
    late.await_rounds(late)
    finish(early, late)


def test_what_cannot_be_averaged_is_refused_by_name(make_node):
    node = make_node()
    with pytest.raises(TypeError, match="average must be"):
        p2psync.TrainingSync(node, model=new_model(), average="yes")
    with pytest.raises(ValueError, match="requires a gradient"):
        p2psync.TrainingSync(node, model=new_model().requires_grad_(False), average=True)
    with pytest.raises(TypeError, match="complex64"):
        p2psync.TrainingSync(node, model=torch.nn.Linear(2, 2, dtype=torch.complex64), average=True)
    with pytest.raises(AttributeError, match="average=True"):
        p2psync.TrainingSync(node, model=new_model()).finish()
    p2psync.TrainingSync(node, model=new_model(), average=True)
    with pytest.raises(ValueError, match="a node of its own"):
        p2psync.TrainingSync(node, model=new_model(), average=True, name="second")
