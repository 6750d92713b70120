"""Unchanged scripts of real frameworks under `--share`, on machines that come and go."""

import importlib.util
import shlex

import pytest
import torch
from safetensors.torch import load_file

from netlab import SshServer
from tests.distributed.beside_gloo import ENVIRONMENT
from tests.distributed.launching import ROOT
from tests.lab.ssh import BARE_PATH, install
from tests.share.machines import HERE, tree
from tests.support import assert_same

pytestmark = pytest.mark.heavy
SCRIPTS = HERE / "scripts.py"


@pytest.fixture
def container(internet):
    """The options of a machine with one open port, behind the kernel's NAT."""
    site = internet.site("symmetric", ports={41234: 7000})
    return site, ("--listen", ":7000", "--announce", f"{site.public_ip}:41234")


@pytest.mark.lab
def test_trainer_has_an_undisturbed_runs_bits_after_each_machine_is_killed_with_its_disk(fleet, internet, container):
    script, pauses = (SCRIPTS, "trainer"), "0:6 1:10"
    first = fleet.start(*container[1], "--nnodes", 2, "--share", "output", *script, site=container[0], pauses=pauses)
    home = fleet.start("--join", first.ticket, "--node-rank", 0, *script, site=internet.site("cone"), pauses=pauses)
    first.wait_to_say("checkpoint-4 is whole")
    home.vanish()
    new = fleet.start("--join", first.ticket, *script, site=internet.site(), pauses=pauses)
    new.wait_to_say("checkpoint-8 is whole")
    new.wait_for("paused at 1:10")
    first.vanish()
    last = fleet.start("--join", new.ticket, *script, site=internet.site("symmetric"))
    new.finish(), last.finish()
    assert [step for step, _ in new.lines("step")] == [*range(5, 11), *range(9, 13)]
    assert_same(load_file(new.output / "model.safetensors"), load_file(home.disk / "undisturbed/model.safetensors"))
    assert tree(last.output) == tree(new.output)


@pytest.mark.lab
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed: make setup-heavy")
def test_one_command_runs_zero3_on_a_container_with_only_ssh_and_leaves_the_best_model_at_home(fleet, internet):
    variables = {"PATH": f"{install(internet.lab.dir)}:{BARE_PATH}", "PYTHONPATH": str(ROOT), **ENVIRONMENT}
    server = SshServer(internet.site("symmetric", ports={41022: 22}), port=41022, environment=variables)
    words = "-e", shlex.join(server.ssh), "--host", f"{server.name}:job", "--share", "output", "train.py", "zero3"
    home = fleet.start(
        *words, files={"train.py": SCRIPTS.read_bytes(), ".gitignore": b"0.*"}, site=internet.site("cone")
    ).finish()
    [[best]] = home.lines("best")
    assert best < 6
    assert_same(*(load_file(home.output / it / "model.safetensors") for it in (".", f"checkpoint-{best}")))
    assert tree(server.home / "job/output") == tree(home.output)
    assert [path.name for path in home.output.glob("checkpoint-*")] == [f"checkpoint-{best}"]


def test_lightning_resumes_on_a_replacement_of_the_machine_that_wrote_its_checkpoints(fleet):
    script, pauses = (SCRIPTS, "lightning"), "0:6"
    first = fleet.start("--nnodes", 2, "--share", "output", *script, pauses=pauses)
    other = fleet.start("--join", first.ticket, *script, pauses=pauses)
    other.wait_to_say("last.ckpt is whole")
    first.vanish()
    new = fleet.start("--join", other.ticket, *script)
    other.finish(), new.finish()
    assert [step for step, _ in new.lines("step")] == list(range(5, 13))
    assert tree(other.output) == tree(new.output)
    assert not (other.output / "checkpoints/epoch=1-step=8.ckpt").exists()
    assert torch.load(other.output / "checkpoints/last.ckpt", weights_only=False)["global_step"] == 12


def test_a_lora_script_under_fabric_leaves_its_adapters_and_the_merged_model_everywhere(fleet):
    first = fleet.start("--nnodes", 2, "--share", "output", SCRIPTS, "lora")
    other = fleet.start("--join", first.ticket, SCRIPTS, "lora").finish()
    assert (files := tree(other.output)) == tree(first.finish().output)
    assert {"step-000002/lit_model.pth.lora", "step-000004/lit_model.pth"} <= files.keys()
    assert not [path for path in files if "conflict" in path]


def test_fsdp2_takes_a_newcomer_in_with_no_step_lost_and_goes_on_without_the_first_machine(fleet):
    script, pauses = (SCRIPTS, "fsdp2"), "0:6 1:14"
    first = fleet.start("--nnodes", "1:2", "--nproc-per-node", 2, "--share", "output", *script, pauses=pauses)
    first.wait_for("paused at 0:6")
    new = fleet.start(
        "--join", first.ticket, *script, files={"output/step_99/.metadata": b"another run's"}, pauses=pauses
    )
    first.wait_to_say("It enters after the next checkpoint")
    assert (new.output / "step_4/.metadata").exists()
    (first.disk.parent / "0:6").touch()
    new.wait_to_say("step_12 is whole")
    new.wait_for("paused at 1:14")
    assert max(step for step, ranks in first.lines("step") if ranks == 2) == 8
    first.vanish()
    new.finish()
    assert new.lines("step") == [[step, 3] for step in range(9, 15)] + [[step, 1] for step in range(13, 17)]
    assert [path.read_bytes() for path in new.disk.glob("output.aside/*/step_99/.metadata")] == [b"another run's"]
    torch.testing.assert_close(torch.load(new.disk / "weights.pt"), trained_alone())


def trained_alone():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():  # as `get_state_dict` does with a fresh optimizer
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for step in range(1, 17):
        batch = torch.randn(12, 16, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]
