"""`p2psync run --share`, with a disk for each machine."""

import pytest
import torch

from tests.share.machines import HERE, tree
from tests.support import wait_until

pytestmark = pytest.mark.heavy
SCRIPTS = HERE / "scripts.py"


def test_the_folder_acts_as_a_clusters_disk(fleet):
    folders, script = ("--share", "output", "--share", "second"), (SCRIPTS, "disk")
    zero = fleet.start("--nnodes", 2, *folders, *script, files={"output/only-0": b"0", "output/both": b"zero"})
    one = fleet.start("--join", zero.ticket, *script, files={"output/sub/only-1": b"1", "output/both": b"one"})
    one.finish(), zero.finish()
    assert (files := tree(zero.output)) == tree(one.output)
    assert {data for path, data in files.items() if path.startswith("result")} == {b"from 0", b"from 1"}
    assert files["open-0.log"] == files["open-1.log"] == b"begun\nended\n"
    assert "disks are separate" not in zero.err + one.err
    assert {path.name for path in one.disk.iterdir()} == {"output", "second", "0.out", "0.err"}


def test_a_machine_that_vanishes_in_mid_save_costs_only_the_steps_since_the_last_checkpoint(fleet):
    script, pauses = (SCRIPTS, "in_place"), "0:6 0:8"
    zero = fleet.start("--nnodes", 2, "--share", "output", *script, pauses=pauses)
    one = fleet.start("--join", zero.ticket, *script, pauses=pauses)
    one.wait_to_say("model.pt is whole")
    (zero.disk.parent / "0:6").touch()
    zero.wait_for("paused at 0:8")
    wait_until(lambda: torch.load(zero.output / "optim_rank1.pt")["step"] == 8, 60)
    zero.vanish()  # the first machine. The other has overwritten its own part of step 4.
    new = fleet.start("--join", one.ticket, *script)
    one.finish(), new.finish()
    assert [step for step, _ in new.lines("step")] == list(range(5, 13))
    assert tree(one.output) == tree(new.output)
    [remains] = (one.disk / "output.aside").glob("*/*")
    assert (remains.name, torch.load(remains)["step"]) == ("optim_rank1.pt", 8)


def test_a_restart_that_does_not_resume_leaves_the_checkpoints_as_they_are(fleet):
    machine = fleet.start("--max-restarts", 3, "--share", "output", SCRIPTS, "forgetful").finish(1)
    assert "the script has begun again from nothing" in machine.err
    assert machine.err.count("Starting rank") == 2
    for step in (1, 2):
        assert not torch.load(machine.output / f"checkpoint-{step}" / "model.pt").any()
        assert (machine.output / f"checkpoint-{step}" / "config.json").read_text() == '{"attempt": 0}'
