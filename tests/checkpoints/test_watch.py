"""Which checkpoint of a growing folder is offered, and following it."""

import json
import os
import shutil
import signal
import time

import pytest
import safetensors.torch
import torch

from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.sink.choice import Wish
from p2psync._checkpoints.sink.output import Output
from p2psync._checkpoints.source.read import read_checkpoint
from p2psync._checkpoints.source.watch import SETTLE_S, SUSPECT_S, Watcher
from p2psync._cli import receiving
from p2psync._cli.offering import Offering
from p2psync._node import api
from tests.checkpoints.support import assert_equal, run_fetch
from tests.support import MIB, noise


@pytest.fixture
def look(tmp_path):
    """The name of what is newly offered, once the folder has been left alone for long enough."""
    watcher, clock = Watcher(tmp_path, [], 0.5), iter(range(0, 10**6, int(SETTLE_S)))

    def look():
        found = [result[0].name for _ in range(3) if (result := watcher.poll(next(clock)))]
        assert len(found) <= 1
        return found[0] if found else None

    return look


def save_as_trainer(root, step, weights=None, finish=True):
    (folder := root / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({"w": torch.ones(1) if weights is None else weights}, folder / "model.safetensors")
    for name in ("optimizer.pt", "rng_state.pth"):
        torch.save(torch.tensor(step), folder / name)
    if finish:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


def test_a_trainers_checkpoint_is_offered_only_once_it_is_finished(tmp_path, look):
    save_as_trainer(tmp_path, 5, finish=False)
    assert look() is None
    for step in (10, 5):  # as a copy of the folder would have them
        save_as_trainer(tmp_path, step)
    assert look() == "checkpoint-10"
    (save_as_trainer(tmp_path, 15, finish=False) / "trainer_state.json").write_text('{"global')
    assert look() is None
    save_as_trainer(tmp_path, 15)
    assert look() == "checkpoint-15"


def test_a_checkpoint_that_is_being_rotated_out_is_never_offered(tmp_path, look):
    old, new = (save_as_trainer(tmp_path, step) for step in (1, 2))
    assert look() == "checkpoint-2"
    for folder in (old, new):
        (folder / "optimizer.pt").unlink()
        assert look() is None
    shutil.rmtree(new)
    assert look() is None


def test_a_run_that_starts_over_is_newer_whatever_its_step(tmp_path, look):
    save_as_trainer(tmp_path, 1000)
    assert look() == "checkpoint-1000"
    save_as_trainer(tmp_path, 10)
    assert look() == "checkpoint-10"


def test_a_file_is_offered_when_its_end_has_been_written(tmp_path, look):
    (folder := tmp_path / "lightning_logs/version_0/checkpoints").mkdir(parents=True)
    torch.save(torch.ones(9), path := folder / "epoch=0-step=9.ckpt")
    whole = path.read_bytes()
    path.write_bytes(whole[:-30])
    assert look() is None
    path.write_bytes(whole)
    assert look() == path.name


def test_a_plain_folder_is_offered_again_when_it_is_saved_again(tmp_path, look):
    for number in range(2):
        torch.save(torch.ones(number + 1), tmp_path / "model.pt")
        assert (look(), look()) == ("", None)


def test_a_slow_receiver_keeps_its_checkpoint_and_unwanted_ones_are_freed(donor, tmp_path, monkeypatch):
    offering, real = Offering(donor), api.Core.fetch

    def publish(step):
        offering.publish(read_checkpoint(save_as_trainer(tmp_path / "run", step)), step)
        offering.sweep()

    def fetch(core, request):
        got = real(core, request)
        if request.name == "p2psync.others":
            for step in range(2, 6):
                publish(step)
        return got

    publish(1)
    monkeypatch.setattr(api.Core, "fetch", fetch)
    assert run_fetch([donor.ticket], tmp_path / "out")["step"] == 1
    assert [snapshot.step for snapshot in api.of(donor).catalog.snapshots("default")] == [1, 5]


@pytest.mark.parametrize(
    ("given", "steps"), [([None] * 4, [0, 1, 2, 3]), ([5, 5, 5, 6, 20], [5, 6, 7, 8, 20]), ([9, 2, 3], [9, 2, 3])]
)
def test_the_offered_step_falls_only_when_the_run_starts_over(donor, tmp_path, given, steps):
    offering, path = Offering(donor), tmp_path / "model.pt"
    for number, (step, expected) in enumerate(zip(given, steps, strict=True)):
        torch.save(noise(1.5 + number / 10), path)
        assert offering.overwritten() == ["model.pt"] * bool(number)
        offering.announce_absence("it is being saved")
        assert offering.publish(read_checkpoint(path, share=0), step) == expected


def test_follow_waits_for_a_first_checkpoint_moves_deltas_and_survives_a_restart(cli, tmp_path):
    (run := tmp_path / "run").mkdir()
    server, ticket = cli.serve(run, "--watch", "--from-disk", "--compression", "on")
    with pytest.raises(Exception, match="no complete checkpoint yet.*--follow"):
        run_fetch([ticket], tmp_path / "out")
    weights = noise(4).view(torch.int32)
    follower = cli.start("fetch", ticket, "-o", "out", "--follow", "--json")
    for step in (1, 2, 3):
        weights[::1000] += 1
        (save_as_trainer(run, step, weights, finish=False) / f"only-in-{step}").touch()
        (run / f"checkpoint-{step}/trainer_state.json").write_text("{}")
        shutil.rmtree(run / f"checkpoint-{step - 1}", ignore_errors=True)
        got = json.loads(follower.stdout.readline())
        assert got["step"] == step and (step == 1 or got["wire_bytes"] < 0.1 * MIB)
        assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(run / f"checkpoint-{step}"))
        assert_equal(safetensors.torch.load_file(tmp_path / "out/model.safetensors"), {"w": weights})
        if step == 2:
            follower.send_signal(signal.SIGTERM)
            assert follower.wait() == 0
            follower = cli.start("fetch", ticket, "-o", "out", "--follow", "--json", "--stall-timeout", "5")
            assert json.loads(follower.stdout.readline())["wire_bytes"] < 0.1 * MIB
    server.kill()
    assert "out holds step 3, whole" in follower.communicate()[1] and follower.returncode == 1
    with pytest.raises(CheckpointError, match="exists"):
        run_fetch([ticket], tmp_path / "out")


def test_follow_keeps_a_file_on_a_programs_newest_state(cli, donor, tmp_path):
    follower = cli.start("fetch", donor.ticket, "-o", "m.safetensors", "--follow", "--include", "model", "--json")
    for step in range(3):
        donor.publish({"model": (model := {"frozen": noise(2), "w": noise(1, step + 1)}), "step": step}, step=step)
        got = json.loads(follower.stdout.readline())
        assert (got["step"], got["reused_bytes"]) == (step, 2 * MIB if step else 0)
        assert_equal(safetensors.torch.load_file(tmp_path / "m.safetensors"), model)


def test_a_checkpoint_that_is_saved_again_in_place_is_never_offered_as_a_mix(tmp_path, look):
    folder = save_as_trainer(tmp_path, 5)
    assert look() == "checkpoint-5"
    safetensors.torch.save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    assert look() is None
    os.utime(save_as_trainer(tmp_path, 5) / "trainer_state.json", ns=(1, 1))
    assert look() == "checkpoint-5"


def make_older(paths, seconds):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


def test_a_watch_that_starts_in_the_middle_of_a_second_save_waits_for_its_end(tmp_path, look):
    make_older((folder := save_as_trainer(tmp_path, 5)).iterdir(), 3600)
    safetensors.torch.save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    assert look() is None
    save_as_trainer(tmp_path, 5)
    assert look() == "checkpoint-5"


@pytest.mark.parametrize(("age", "waits"), [(0, True), (2 * SUSPECT_S, False)])
def test_a_copy_whose_weights_came_last_is_offered_once_it_has_stood_still(tmp_path, age, waits):
    make_older((folder := save_as_trainer(tmp_path, 5)).iterdir(), 3600)
    make_older([folder / "model.safetensors"], age)
    watcher = Watcher(tmp_path, [], 0.5)
    if waits:
        assert watcher.poll(0) is None and "checkpoint-5 has weights that are newer" in watcher.problem
    assert watcher.poll(SUSPECT_S)[0].name == "checkpoint-5"


def test_a_step_is_not_offered_before_the_parts_that_the_last_one_had(tmp_path, look):
    def save(part):
        (tmp_path / part).mkdir(parents=True)
        torch.save(torch.ones(1), tmp_path / part / "__0_0.distcp")
        (tmp_path / part / ".metadata").write_bytes(b"__0_0.distcp")

    save("step-1/model")
    save("step-1/optimizer")
    assert look() == "step-1"
    save("step-2/model")
    assert look() is None
    save("step-2/optimizer")
    assert look() == "step-2"


def test_follow_never_replaces_a_backup_by_an_earlier_step_and_keeps_the_users_files(
    donor, joiner, tmp_path, monkeypatch
):
    def publish(step):
        Offering(donor).publish(read_checkpoint(save_as_trainer(tmp_path / "run", step)), step)

    def follow():
        output = Output(tmp_path / "out", replace=False, follow=True)
        with output.claimed():
            receiver = receiving.Receiver(joiner, api.Request(peers=[donor.ticket]), output, Wish(output.path), None)
            return next(receiver.follow()).parts[-1].step

    publish(11)
    assert follow() == 11
    (tmp_path / "out/notes.txt").write_text("mine")
    publish(1)
    monkeypatch.setattr(receiving, "tell", lambda warning: "holds step 11" in warning and publish(12))
    assert follow() == 12
    assert (tmp_path / "out/notes.txt").read_text() == "mine" and torch.load(tmp_path / "out/optimizer.pt") == 12
