"""Which checkpoint of a growing folder is offered, and following it."""

import contextlib
import itertools
import json
import os
import pickle
import shutil
import signal
import sys
import time

import pytest
import safetensors.torch
import torch

from p2psync import LimitExceededError
from p2psync._checkpoints import CheckpointError
from p2psync._mirror import moving, receiving
from p2psync._mirror.offering import Offering
from p2psync._mirror.source import Rules
from p2psync._mirror.watch import Watcher
from p2psync._node import api
from p2psync._store.files.store import check_space
from p2psync._wire.ticket import parse_ticket
from tests.checkpoints.support import assert_equal, files, read, run_fetch
from tests.support import MIB, noise


@pytest.fixture
def look(backup):
    return backup.look


@pytest.fixture
def run(backup):
    return backup.run


def save_as_trainer(root, step, weights=None, finish=True):
    (folder := root / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file({"w": torch.ones(1) if weights is None else weights}, folder / "model.safetensors")
    for name in ("optimizer.pt", "rng_state.pth"):
        torch.save(torch.tensor(step), folder / name)
    if finish:
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


def test_a_trainers_checkpoint_is_offered_only_once_it_is_finished(run, look):
    save_as_trainer(run, 5, finish=False)
    assert look() is None
    for step in (5, 10):
        save_as_trainer(run, step)
    assert look() == "checkpoint-10"
    (save_as_trainer(run, 15, finish=False) / "trainer_state.json").write_text('{"global')
    assert look() is None
    save_as_trainer(run, 15)
    assert look() == "checkpoint-15"


@pytest.mark.parametrize("result", ["samples_{}.pt", "grid_{}.pt"])
@pytest.mark.parametrize("saved", [["checkpoint_{}.pt"], ["model.pt", "optimizer.pt"]], ids=["numbered", "in place"])
def test_tensors_written_between_two_saves_never_take_the_checkpoints_place(run, look, saved, result):
    for step in (100, 200, 300):
        for name in saved:
            torch.save({"w": torch.ones(9000), "step": step}, run / name.format(step))
        assert look() == (offered := saved[0].format(step) if len(saved) == 1 else "")
        torch.save(torch.ones(3), run / result.format(step + 50))
        assert look() in (None, offered)


def test_a_checkpoint_that_is_being_rotated_out_is_never_offered(run, look):
    old, new = (save_as_trainer(run, step) for step in (1, 2))
    assert look() == "checkpoint-2"
    for folder in (old, new):
        (folder / "optimizer.pt").unlink()
        assert look() is None
    shutil.rmtree(new)
    assert look() is None


def test_a_run_that_starts_over_is_newer_whatever_its_step(run, look):
    save_as_trainer(run, 1000)
    assert look() == "checkpoint-1000"
    save_as_trainer(run, 10)
    assert look() == "checkpoint-10"


def test_a_file_is_offered_when_its_end_has_been_written(run, look):
    (folder := run / "lightning_logs/version_0/checkpoints").mkdir(parents=True)
    torch.save(torch.ones(9), path := folder / "epoch=0-step=9.ckpt")
    whole = path.read_bytes()
    path.write_bytes(whole[:-30])
    assert look() is None
    path.write_bytes(whole)
    assert run / look() == path


def test_a_plain_folder_is_offered_again_when_it_is_saved_again(run, look):
    for number in range(2):
        torch.save(torch.ones(number + 1), run / "model.pt")
        assert (look(), look()) == ("", None)


def test_a_slow_receiver_keeps_its_checkpoint_and_unwanted_ones_are_freed(donor, tmp_path, monkeypatch):
    offering, real = Offering(donor), api.Core.fetch

    def publish(step):
        offering.publish(read(save_as_trainer(tmp_path / "run", step)), step)
        offering.sweep()

    def fetch(core, request):
        got = real(core, request)
        if request.name == "p2psync.values":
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
        assert offering.publish(read(path, share=0), step) == expected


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


def test_follow_keeps_a_file_on_a_programs_newest_state(cli, donor, tmp_path):
    follower = cli.start("fetch", donor.ticket, "-o", "m.safetensors", "--follow", "--include", "model", "--json")
    for step in range(3):
        donor.publish({"model": (model := {"frozen": noise(2), "w": noise(1, step + 1)}), "step": step}, step=step)
        got = json.loads(follower.stdout.readline())
        assert (got["step"], got["reused_bytes"]) == (step, 2 * MIB if step else 0)
        assert_equal(safetensors.torch.load_file(tmp_path / "m.safetensors"), model)


def test_a_checkpoint_that_is_saved_again_in_place_is_never_offered_as_a_mix(run, look):
    folder = save_as_trainer(run, 5)
    assert look() == "checkpoint-5"
    safetensors.torch.save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    assert look() is None
    save_as_trainer(run, 5)
    assert look() == "checkpoint-5"


def make_older(paths, seconds):
    for path in paths:
        os.utime(path, (time.time() - seconds,) * 2)


def test_a_watch_that_starts_after_a_second_save_broke_off_names_it_until_it_is_mended(run, backup):
    make_older(save_as_trainer(run, 4).iterdir(), 7200)
    make_older((folder := save_as_trainer(run, 5)).iterdir(), 3600)
    safetensors.torch.save_file({"w": torch.ones(2)}, folder / "model.safetensors")
    assert (backup.look(), backup.look()) == ("checkpoint-4", None)
    assert "checkpoint-5 may be a mix" in backup.newer and "touch trainer_state.json" in backup.newer
    (folder / "trainer_state.json").touch()
    assert (backup.look(), backup.newer) == ("checkpoint-5", "")


@pytest.mark.parametrize("marked", [True, False])
def test_a_second_save_that_broke_off_is_refused_without_watch_too(run, marked):
    folder = save_as_trainer(run, 5, finish=marked).rename(run / "latest")
    make_older(folder.iterdir(), 20)
    (folder / "model.safetensors").touch()
    read(folder)  # as after a copy
    make_older(set(folder.iterdir()) - {folder / "model.safetensors"}, 3600)
    for served in (folder, run):
        with pytest.raises(CheckpointError, match="latest may be a mix of two saves.*touch"):
            read(served)
    (folder / ".gitattributes").touch()  # as after a slow download
    read(folder)
    (folder / ".gitattributes").unlink()
    make_older(folder.iterdir(), 3600)
    safetensors.torch.save_file({"w": torch.ones(1)}, folder / "model.fp16.safetensors")  # an export
    read(folder)


@pytest.mark.parametrize("pause", [0, 3600])
def test_a_final_model_never_costs_the_last_checkpoint_with_an_optimizer(run, backup, pause):
    make_older(sorted(save_as_trainer(run, 30).iterdir()), pause)
    if pause:
        backup.look()
    safetensors.torch.save_file({"w": torch.ones(2)}, run / "model.safetensors")
    (run / "trainer_state.json").write_text('{"global_step": 35}')
    make_older([run / "model.safetensors", run / "trainer_state.json"], 0)
    assert backup.look() == ""
    for number in range(4):
        make_older(sorted(save_as_trainer(run, 1, torch.ones(number + 3)).iterdir()), 0)
        assert backup.look() == "checkpoint-1"
    assert 30 in [torch.load(path) for path in (run.parent / "backup.kept").rglob("optimizer.pt")]


def save(run, **values):
    """Each file a little after the last, whatever the clock of the file system."""
    for name, value in values.items():
        (path := run / f"{name}.pt").parent.mkdir(exist_ok=True)
        torch.save(value if isinstance(value, dict) else {"w": torch.tensor(value)}, path)
        os.utime(path, ns=(time.time_ns(),) * 2)


def values(folder):
    return {path.stem: torch.load(path)["w"].item() for path in folder.glob("*.pt")}


def test_files_with_one_number_are_one_checkpoint(run, backup):
    save(run, model_100=1, optimizer_100=1, ema_100=1, model_200=2, optimizer_200=2)
    assert backup.look() == "model_100.pt" and "model_200.pt lacks ema_#.pt" in backup.newer
    save(run, ema_200=2)
    assert backup.look() == "model_200.pt" and backup.kept == []
    assert values(backup.path) == {"model_200": 2, "optimizer_200": 2, "ema_200": 2}


def test_offers_go_on_beside_a_best_file_a_growing_log_and_a_folder_of_samples(run, backup):
    save(run, last=0, best=0)
    for number in range(4):
        (run / f"samples_epoch{number}").mkdir()
        (run / f"samples_epoch{number}/0.png").write_bytes(b"\0")
        (run / "train.log").write_text("step\n" * number)
        save(run, last=number)
        assert backup.look() == "" and values(backup.path) == {"last": number, "best": 0}
    (run / "train.log").write_text("more")
    (run / "last.pt.tmp").write_bytes(b"PK")
    (run / "later.png").touch()
    make_older([run / "later.png"], -600)
    assert backup.look() is None


def test_a_file_that_is_never_saved_again_holds_up_one_save_and_says_so(run, backup):
    save(run, vae=0, model=0)
    assert backup.look() == ""
    save(run, model=1)
    assert backup.look() is None and "vae.pt may be left from an earlier one" in backup.newer
    for number in (2, 3):
        save(run, model=number)
        assert backup.look() == "" and values(backup.path) == {"model": number, "vae": 0}


def test_suspicion_survives_a_restart_and_the_remedies_work(run, backup):
    save(run, model=0, optimizer=0)
    assert backup.look() == ""
    for number in (1, 2, 3):
        save(run, model=number)
        backup.restart()
        assert backup.look() is None and "optimizer.pt may be left from an earlier one" in backup.newer
    backup.restart(exclude=["optimizer.pt"])
    assert backup.look() == "" and values(backup.path) == {"model": 3}
    assert values(backup.path.with_suffix(".kept") / backup.kept[0]) == {"model": 0, "optimizer": 0}


@pytest.mark.parametrize(
    ("saved", "offered"),
    [
        ("model_v1.pt model_v2.pt model_v3.pt", "model_v3.pt"),
        ("net9.pt opt9.pt net10.pt opt10.pt", "net10.pt opt10.pt"),
        ("opt-125m_1.pt opt-125m_2.pt", "opt-125m_2.pt"),
        ("loss_0.91.pt loss_0.30.pt", "loss_0.30.pt"),
        ("step_1.pt step_2.pt final.pt", "final.pt step_2.pt"),
        ("model_and_optimizer_5.pt", "model_and_optimizer_5.pt"),
        ("model_1.ckpt optimizer_1.ckpt", "model_1.ckpt optimizer_1.ckpt"),
        ("consolidated.00.pth consolidated.01.pth", "consolidated.00.pth consolidated.01.pth"),
        ("epoch_1/a.pt final/b.pt", "b.pt"),
        ("step_1/a.pt tmp-step_2/b.pt c.pt.tmp", "a.pt"),
        ("modules.json model.pt 2_Dense/model.pt", "2_Dense/model.pt model.pt modules.json"),
    ],
)
def test_what_is_one_checkpoint(run, backup, saved, offered):
    for name in saved.split():
        (path := run / name).parent.mkdir(exist_ok=True)
        path.write_text("{}") if name.endswith(".json") else torch.save(torch.ones(1), path)
        os.utime(path, ns=(time.time_ns(),) * 2)
    assert backup.look() is not None and sorted(files(backup.path)) == offered.split()


def test_a_file_from_the_future_does_not_outrank_the_saves_to_come(run, backup):
    save(run, step_1=1)
    make_older([run / "step_1.pt"], -(10**9))
    watcher = Watcher(run, Rules())
    assert watcher.poll(lambda: time.time() - 9, id) is None and watcher.poll(time.time, id)
    save(run, step_2=2)
    assert watcher.poll(time.time, id).origin.name == "step_2.pt"


def test_a_job_that_starts_from_nothing_never_destroys_the_furthest_checkpoint(run, backup):
    backup.path = backup.path.with_suffix(".pt")
    (run / "config.json").write_text("{}")
    for step in (900, 1000, 100, 200, 100, 100, 100, 100):
        save(run, last={"step": step, "w": torch.rand(1)})
        assert backup.look() == "" and torch.load(backup.path)["step"] == step
    assert backup.kept == ["1-step-1000.pt", "4-step-100.pt", "5-step-100.pt"]
    assert torch.load(run.parent / "backup.pt.kept/1-step-1000.pt")["step"] == 1000
    backup.restart()
    assert backup.look() == "" and len(backup.kept) == 3 and backup.kept[-1] == "5-step-100.pt"


def test_checkpoints_that_tell_no_step_are_counted_anew_when_serve_starts_again(run, backup):
    for values_of_a_session in ((1, 2, 3, 4, 5), (10, 20, 30, 40)):
        backup.restart()
        backup.look()
        for value in values_of_a_session:
            save(run, model=value)
            backup.look()
    assert [values(run.parent / "backup.kept" / name)["model"] for name in backup.kept] == [4, 5, 10, 20, 30]


def train(seed, saves):
    """The weights at each save of a real run. Its batches are its own, also if its first weights are not."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.LayerNorm(24), torch.nn.Linear(24, 24))
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1), torch.Generator().manual_seed(saves)
    for _ in range(saves):
        for batch in torch.randn(5, 8, 24, generator=batches):
            optimizer.zero_grad()
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
        yield model.state_dict()


@pytest.mark.parametrize("seed", [0, 1], ids=["from the same weights", "from others"])
def test_the_weights_show_that_a_job_which_tells_no_step_has_started_over(run, backup, seed):
    for state in train(0, 6):
        save(run, model=state)
        backup.look()
    assert backup.kept == ["1-save-1"]
    for _ in range(2):
        for again in train(seed, 3):
            save(run, model=again)
            backup.look()
    assert_equal(torch.load(run.parent / "backup.kept/2-save-6/model.pt"), state)


@pytest.mark.parametrize("other", [lambda _: next(train(1, 1)), lambda old: {k: v * torch.nan for k, v in old.items()}])
def test_a_higher_step_with_unrelated_weights_is_not_taken_for_a_later_one(run, backup, other):
    for step, state in enumerate(train(0, 2), 1):
        save(run, last={"step": step, "model": state})
        backup.look()
    save(run, last={"step": 3, "model": other(state)})
    assert backup.look() == "" and backup.kept == ["1-step-2"]


@pytest.mark.parametrize("name", ["checkpoint.pth.tar", "checkpoint.tar", "model.bin", "model.pkl"])
def test_a_file_that_breaks_off_is_neither_offered_nor_left_out(run, backup, name):
    save(run, best=0)
    state, path = {"w": torch.ones(999)}, run / name
    path.write_bytes(pickle.dumps(state)) if name.endswith(".pkl") else torch.save(state, path)
    assert backup.look() == "" and name in files(backup.path)
    for size in (2000, 0):
        os.truncate(path, size)
        os.utime(path, ns=(time.time_ns(),) * 2)
        assert backup.look() is None and f"{name} is cut short" in backup.newer


def test_a_last_file_has_the_step_in_the_name_of_its_twin(run, backup):
    for step in (900, 1000, 100, 200, 300, 400):
        for name in (f"epoch=0-step={step}", "last"):
            torch.save(torch.tensor(step), run / f"{name}.ckpt")
            os.utime(run / f"{name}.ckpt", ns=(time.time_ns(),) * 2)
        assert backup.look() == "last.ckpt"
    assert backup.kept == ["1-step-1000"]


def test_what_a_watched_checkpoint_needs_cannot_be_left_out_in_silence(run, backup):
    folder = save_as_trainer(run, 1)
    (folder / "config.json").write_text('{"auto_map": {"AutoModel": "modeling.Mine"}}')
    (folder / "modeling.py").touch()
    backup.restart(exclude=["*.py"])
    assert backup.look() is None and "needs modeling.py, but --exclude" in backup.newer
    (folder / "scheduler.pt").symlink_to("absent")
    backup.restart()
    assert backup.look() is None and "scheduler.pt is a broken link" in backup.newer


def test_a_higher_step_of_another_trainer_run_is_not_taken_for_a_later_one(run, backup):
    for step, losses, kept in ((1, [9], []), (2, [9, 8], []), (3, [7, 6, 5], ["1-step-2"])):
        state = {"global_step": step, "log_history": [{"loss": loss} for loss in losses]}
        (save_as_trainer(run, step, finish=False) / "trainer_state.json").write_text(json.dumps(state))
        assert backup.look() and backup.kept == kept


def test_a_full_disk_costs_a_kept_copy_but_never_the_furthest(run, backup, monkeypatch):
    for step in (9, 1, 1):
        save(run, last={"step": step, "w": torch.rand(1)})
        backup.look()
    assert backup.kept == ["1-step-9", "2-step-1"]
    monkeypatch.setattr(receiving, "check_space", lambda folder, _: check_space(folder, 2**62))
    save(run, last={"step": 2})
    with pytest.raises(LimitExceededError):
        backup.look()
    assert backup.kept == ["1-step-9"]


@pytest.mark.parametrize("lacking", ["nothing", "links", "links and exchange"])
def test_the_users_own_files_stay_in_place_while_they_are_open(run, backup, monkeypatch, lacking):
    def refuse(*_, **__):
        raise PermissionError

    if "links" in lacking:
        monkeypatch.setattr(os, "link", refuse)
    if "exchange" in lacking:
        monkeypatch.setattr(moving, "exchange", lambda *_: False)
    save(run, step_5=5)
    backup.look()
    for name in ("plots", "empty"):
        (backup.path / name).mkdir()
    with (backup.path / "eval.log").open("a", buffering=1) as log, (backup.path / "plots/a").open("ab", 0) as plot:
        for step in (6, 1):
            save(run, **{f"step_{step}": step})
            assert backup.look() and values(backup.path) == {f"step_{step}": step}
            print(step, file=log)
            plot.write(b".")
    assert (backup.path / "eval.log").read_text() == "6\n1\n" and (backup.path / "plots/a").read_text() == ".."
    assert (backup.path / "empty").is_dir() and os.listdir(run.parent / "backup.kept/1-step-6") == ["step_6.pt"]


def test_a_follower_that_is_killed_anywhere_in_a_swap_loses_nothing(run, backup, monkeypatch):
    countdown = -1

    def mortal(real):
        def call(*arguments, **options):
            nonlocal countdown
            in_sink = sys._getframe(1).f_globals["__name__"].startswith(("p2psync._mirror", "pathlib"))
            if in_sink and (countdown := countdown - 1) == -1:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        return call

    for name in ("rename", "replace", "link", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, mortal(getattr(os, name)))
    save(run, last={"step": 99, "w": torch.tensor(99)})
    backup.look()
    with (backup.path / "notes").open("a", buffering=1) as notes:
        for moment in itertools.count():
            save(run, last={"step": 1, "w": torch.tensor(moment)})
            countdown = moment
            with contextlib.suppress(KeyboardInterrupt):
                backup.look()
            survived, countdown = countdown >= 0, -1
            backup.restart()
            assert backup.look() == "" and values(backup.path) == {"last": moment}
            assert values(run.parent / "backup.kept/1-step-99") == {"last": 99}
            notes.write(".\n")
            if survived:
                break
    assert moment > 8 and (backup.path / "notes").read_text() == ".\n" * (moment + 1)
    assert len(backup.kept) <= 3


def test_a_step_is_not_offered_before_the_parts_that_the_last_one_had(run, look):
    def save(part):
        (run / part).mkdir(parents=True)
        torch.save(torch.ones(1), run / part / "__0_0.distcp")
        (run / part / ".metadata").write_bytes(b"__0_0.distcp")

    save("step-1/model")
    save("step-1/optimizer")
    assert look() == "step-1"
    save("step-2/model")
    assert look() is None
    save("step-2/optimizer")
    assert look() == "step-2"


@pytest.mark.heavy
def test_both_commands_name_what_is_not_offered_and_a_restart_needs_no_force(cli, run, tmp_path):
    def says(process, words):
        assert any(words in line for line in process.stderr)

    save(run, model_8=8, optimizer_8=8, model_9=9, optimizer_9=9)
    server, ticket = cli.serve(run, "--watch", "--identity", "keys")
    follower = cli.start("fetch", ticket, "-o", "out", "--follow")
    says(follower, "Wrote step 9 to")
    save(run, model_9=90)
    for process in (server, follower):
        says(process, "not offered: model_9.pt may be a mix of two saves")
    server.kill()
    server.wait()
    cli.start("serve", run, "--watch", "--identity", "keys", "--listen", parse_ticket(ticket).addresses[0])
    says(follower, "offers step 8, which it saved before the step 9 that the output holds")
    save(run, model_1=1, optimizer_1=1)
    says(follower, "out.kept/1-step-9")
    says(follower, "Wrote step 1 to")
    follower.terminate()
    assert "out.kept/1-step-9" in follower.stderr.read() and follower.wait() == 0
    assert values(tmp_path / "out") == {"model_1": 1, "optimizer_1": 1}
    assert values(tmp_path / "out.kept/1-step-9") == {"model_9": 9, "optimizer_9": 9}


@pytest.mark.parametrize("ranks", [2, 4])
def test_files_numbered_from_zero_that_are_written_at_once_are_those_of_ranks(run, backup, ranks):
    for value in (1, 2):
        save(run, **(saved := {f"model_{rank}": value for rank in range(ranks)}))
        make_older(run.iterdir(), 3600 / value)
        assert backup.look() == "" and values(backup.path) == saved
    save(run, model_0=3)
    assert backup.look() is None and values(backup.path) == saved


def test_files_numbered_from_zero_that_are_written_one_by_one_are_saves(run, backup):
    for epoch in range(4):
        save(run, **{f"model_{epoch}": epoch})
        make_older([run / f"model_{epoch}.pt"], 100 - 10 * epoch)
        assert backup.look() and values(backup.path) == {f"model_{epoch}": epoch}
