"""What a Lightning joiner resumes besides the weights: checkpoint hooks' state, and the place in the data."""

import argparse
import random
import threading
import time

import lightning
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import p2psync
from p2psync._training.adapters.lightning_feed import _sample_of
from tests.frameworks.lightning_peer import QUIET, Noisy
from tests.frameworks.peers import BATCH, data, network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error:You're resuming")


class Module(lightning.LightningModule):
    def __init__(self, seed, loader):
        super().__init__()
        self.network, self.loader = network(seed), loader
        self.seen = []

    def train_dataloader(self):
        return self.loader()

    def training_step(self, batch, _):
        batch = sum(batch) if isinstance(batch, list) else batch
        self.seen.append(batch.tolist())
        return (self.network(batch) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Counting(Module):
    total = 0.0

    def on_train_batch_end(self, output, *_):
        self.total += output["loss"].item()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["total"] = self.total
        del checkpoint["optimizer_states"]

    def on_load_checkpoint(self, checkpoint):
        self.total, self.loaded_at = checkpoint["total"], checkpoint["global_step"]


class Ema(lightning.Callback):
    """It keeps its shadows among the module's weights, as some do."""

    shadows = None

    def on_train_batch_end(self, trainer, module, *_):
        weights = [parameter.detach().clone() for parameter in module.parameters()]
        self.shadows = [old.lerp(new, 0.1) for old, new in zip(self.shadows or weights, weights, strict=True)]

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["state_dict"]["ema"] = self.shadows

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.shadows = checkpoint["state_dict"].pop("ema")
        assert checkpoint["state_dict"].keys() == module.state_dict().keys()


def shuffled(**options):
    return lambda: DataLoader(Noisy(), BATCH, shuffle=True, **options)


def fit(node, module, join=None, callbacks=(), **options):
    trainer = lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **QUIET, **{"max_epochs": 3, **options})
    p2psync.lightning.attach(trainer, node, join=join, timeout=60)
    trainer.fit(module)
    return module


@pytest.fixture
def joiner(make_node):
    """One that others can reach."""
    return make_node()


@pytest.fixture
def hand_over(donor, joiner):
    """The joiner runs to its end while the donor waits before a step. Returns the error that refused it, if any."""

    def hand_over(first, second, step, callbacks=((), ()), **options):
        errors = []

        def join():
            try:
                fit(joiner, second, donor.ticket, callbacks[1], **options)
            except Exception as error:
                errors.append(error)

        class Wait(lightning.Callback):
            def on_train_batch_start(self, trainer, *_):
                if trainer.global_step == step:
                    drawn = torch.get_rng_state(), random.getstate()
                    (thread := threading.Thread(target=join)).start()
                    thread.join()
                    torch.set_rng_state(drawn[0])
                    random.setstate(drawn[1])

        fit(donor, first, None, [Wait(), *callbacks[0]], **options)
        if errors:
            raise errors[0]

    return hand_over


def test_what_checkpoint_hooks_save_travels(hand_over, caplog):
    ours, theirs = Counting(1, shuffled()), Counting(0, shuffled())
    emas = Ema(), Ema()
    hand_over(theirs, ours, 9, callbacks=[[ema] for ema in emas])
    assert (ours.total, ours.loaded_at) == (theirs.total, 9)
    assert all(torch.equal(*pair) for pair in zip(emas[0].shadows, emas[1].shadows, strict=True))
    assert not [record for record in caplog.records if record.name == "p2psync"]


def test_a_slow_hook_is_called_only_for_a_peer_and_gives_that_steps_state(donor, joiner):
    calls, fetched = [], []
    fetching = threading.Thread(target=lambda: fetched.append(joiner.fetch(donor.ticket, timeout=60)))

    class Slow(Counting):
        def on_save_checkpoint(self, checkpoint):
            time.sleep(0.2)
            calls.append(self.global_step)
            checkpoint["saved_at"] = self.global_step

        def on_train_batch_end(self, *_):
            if self.global_step == 10:
                fetching.start()
            self.trainer.should_stop = bool(fetched)

    fit(donor, Slow(0, shuffled()), max_epochs=-1)
    fetching.join()
    (got,) = fetched
    assert got.state["extra"]["on_load_checkpoint"]["saved_at"][1] == got.step >= 10
    assert not set(calls) & set(range(6, 10))


def test_a_hook_that_raises_refuses_the_joiner_and_spares_the_donor(hand_over, caplog):
    class Late(Counting):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["total"] = self.total / max(self.global_step - 2, 0)

    theirs = Late(0, shuffled())
    with pytest.raises(p2psync.NoStateError, match="on_save_checkpoint raised ZeroDivisionError"):
        hand_over(theirs, Late(1, shuffled()), 2)
    assert len(theirs.seen) == 21 and caplog.text.count("no peer can join") == 1
    hand_over(Late(0, shuffled()), ours := Late(1, shuffled()), 3)
    assert len(ours.seen) == 18


def test_a_saved_object_that_cannot_travel_must_be_the_same_on_both_sides(hand_over):
    class Configured(Counting):
        def __init__(self, seed, width):
            super().__init__(seed, shuffled())
            self.config = argparse.Namespace(width=width)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["own"] = {"config": self.config, "total": self.total}

        def on_load_checkpoint(self, checkpoint):
            self.config, self.total = checkpoint["own"].values()

    hand_over(theirs := Configured(0, 8), ours := Configured(1, 8), 9)
    assert (ours.total, ours.config) == (theirs.total, theirs.config)
    with pytest.raises(p2psync.StateMismatchError, match=r"own\.config.*cannot travel"):
        hand_over(Configured(0, 8), Configured(1, 9), 9)


def test_a_donor_without_the_joiners_hooks_is_a_mismatch(hand_over):
    with pytest.raises(p2psync.StateMismatchError, match="on_load_checkpoint is only here"):
        hand_over(Module(0, shuffled()), Counting(1, shuffled()), 1)


def test_a_hook_that_saves_what_nothing_restores_is_not_called(donor):
    class Exporting(Module):
        def on_save_checkpoint(self, checkpoint):
            raise AssertionError("it would write files")

    assert len(fit(donor, Exporting(0, shuffled())).seen) == 21


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        (lambda: shuffled(generator=torch.Generator().manual_seed(5))(), {}),
        (shuffled(num_workers=2, multiprocessing_context="fork"), {}),
        (shuffled(), {"reload_dataloaders_every_n_epochs": 1}),
        (lambda: [shuffled()(), shuffled()()], {"limit_train_batches": 6}),
        (lambda: StatefulDataLoader(Noisy(), BATCH, shuffle=True), {}),
    ],
    ids=["own generator", "workers", "reloaded", "two", "stateful"],
)
def test_a_joiner_gets_the_donors_batches_with_their_augmentations(hand_over, loader, options):
    ours, theirs = Module(1, loader), Module(0, loader)
    hand_over(theirs, ours, 10, **options)
    assert ours.seen == theirs.seen[10:]


@pytest.mark.parametrize("step", [3, 10])
def test_persistent_workers_give_the_donors_order(hand_over, step):
    def loader():
        return DataLoader(data(), BATCH, True, num_workers=1, persistent_workers=True, multiprocessing_context="fork")

    ours, theirs = Module(1, loader), Module(0, loader)
    hand_over(theirs, ours, step)
    assert ours.seen == theirs.seen[step:]


def test_a_long_read_up_to_the_donors_batch_is_explained_once(hand_over, monkeypatch, caplog):
    monkeypatch.setattr("p2psync._training.adapters.lightning_feed._QUIET_S", -1)
    hand_over(Module(0, shuffled()), Module(1, shuffled()), 5)
    assert caplog.text.count("still reading up to the peer's batch") == 1 and "1 of 5" in caplog.text


def test_a_finished_run_goes_on_in_its_own_order(donor, joiner, make_node):
    def loader():
        return shuffled(generator=torch.Generator().manual_seed(5))()

    random.seed(0)
    fit(donor, Module(0, loader), max_epochs=1)
    ours = fit(joiner, Module(1, loader), donor.ticket)
    random.seed(0)
    assert ours.seen == fit(make_node(), Module(0, loader)).seen[7:]


class Secretive(torch.utils.data.Sampler):
    def __init__(self):
        self.order = random.Random(0)

    def __len__(self):
        return len(data())

    def __iter__(self):
        return iter(self.order.sample(range(len(self)), len(self)))


@pytest.mark.parametrize(
    ("theirs", "ours", "reason"),
    [
        (lambda: DataLoader(data(), BATCH, sampler=Secretive()), None, "gives another batch"),
        (lambda: DataLoader(data(), BATCH), lambda: DataLoader(data().flip(0), BATCH), "gives another batch"),
        (shuffled(), lambda: DataLoader(data(), 2), "num_training_batches is 7 there and 14 here"),
    ],
    ids=["a sampler's own state", "other data", "other batches"],
)
def test_a_loader_that_cannot_find_the_donors_batch_is_refused(hand_over, joiner, make_node, theirs, ours, reason):
    module = Module(1, ours or theirs)
    with pytest.raises(p2psync.StateMismatchError, match=f"{reason}.*StatefulDataLoader"):
        hand_over(Module(0, theirs), module, 16)
    assert not module.seen
    with pytest.raises(p2psync.NoStateError):
        make_node().fetch(joiner.ticket)


def test_a_batch_that_is_not_row_major_is_not_copied_to_be_sampled():
    images = torch.randn(8, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    with torch.profiler.profile() as profile:
        (shape, values), _ = _sample_of([images, torch.tensor(1)])
    assert shape == images.shape and 100 < len(values) < 200
    assert "aten::copy_" not in {event.name for event in profile.events()}


def test_data_that_differs_only_by_rounding_is_the_same_batch(hand_over):
    module = Module(1, lambda: DataLoader(data().bfloat16().float(), BATCH))
    hand_over(Module(0, lambda: DataLoader(data(), BATCH)), module, 16)
    assert len(module.seen) == 5
