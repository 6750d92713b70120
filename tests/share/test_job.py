"""`p2psync run --share`, with a disk for each machine."""

import pytest
import torch

from netlab import Link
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
    one.wait_to_say("Restarting every rank")
    mistyped = fleet.start("--join", one.ticket, "--share", "output", "--share", "logs", *script)
    assert "the job shares output. Give one --share for each" in mistyped.finish(1).err
    new = fleet.start("--join", one.ticket, *script)
    one.finish(), new.finish()
    assert [step for step, _ in new.lines("step")] == list(range(5, 13))
    assert tree(one.output) == tree(new.output)
    [remains] = (one.disk / "output.aside").glob("*/*")
    assert (remains.name, torch.load(remains)["step"]) == ("optim_rank1.pt", 8)


@pytest.mark.lab
def test_the_sides_of_a_partition_never_overwrite_each_others_work(fleet, internet):
    sites, script = [internet.site(), internet.site("cone", link=Link(delay_ms=50))], (SCRIPTS, "endless")
    first = fleet.start("--nnodes", "1:2", "--share", "output", *script, site=sites[0], stall=6)
    machines = [first, fleet.start("--join", first.ticket, *script, site=sites[1], stall=6)]
    machines[1].wait_to_say("is whole on this machine")
    wait_until(lambda: any(ranks == 2 for it in machines for _, ranks in it.lines("saved")), 170)

    def alone(machine):
        return [step for step, ranks in machine.lines("saved") if ranks == 1]

    before = [len(alone(machine)) for machine in machines]
    with sites[1].blackhole():
        wait_until(lambda: all(len(alone(it)) > count + 1 for it, count in zip(machines, before, strict=True)), 170)
    starts = first.err.count(" of 2.")
    first.wait_to_say(" of 2.", starts + 1)
    (first.disk.parent / "stop").touch()
    assert tree(machines[0].finish().output) == tree(machines[1].finish().output)
    kept = [torch.load(path) for path in first.disk.parent.rglob("model.pt")]
    for machine in machines:
        assert set(alone(machine)[:-1]) <= {
            it["step"] for it in kept if it["by"] == machine.disk.name and it["ranks"] == 1
        }
    assert len({it["by"] for it in map(torch.load, first.output.rglob("model.pt")) if it["ranks"] == 1}) == 1


def test_a_restart_that_does_not_resume_leaves_the_checkpoints_as_they_are(fleet):
    machine = fleet.start("--max-restarts", 3, "--share", "output", SCRIPTS, "forgetful").finish(1)
    assert "the script has begun again from nothing" in machine.err
    assert machine.err.count("Starting rank") == 2
    for step in (1, 2):
        assert not torch.load(machine.output / f"checkpoint-{step}" / "model.pt").any()
        assert (machine.output / f"checkpoint-{step}" / "config.json").read_text() == '{"attempt": 0}'
