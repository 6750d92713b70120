"""Replicas that drift apart stop the job, and nothing else does. With real processes and real frameworks."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys

import pytest

from tests.distributed.beside_gloo import ENVIRONMENT
from tests.distributed.launching import ROOT, Launcher
from tests.support import wait_until

# What the error must say, or None where there must be none.
TWO_RANKS = {
    "ddp_with_another_rate": "the optimizer's lr is 0.01 on rank 0 and 0.011 on rank 1",
    "ddp_for_one_step": "betas[1] is 0.999 on rank 0 and 0.9999 on rank 1",
    "ddp_with_another_optimizer": "the optimizer is AdamW on rank 0 and SGD on rank 1",
    "ddp_resumed_on_one_rank": "the optimizer's step is 2 on rank 0 and 12 on rank 1",
    "ddp_with_weights_loaded_on_one_rank": "began with different values",
    "ddp_disturbed_late": "moved differently",
    "ddp_disturbed_in_the_last_step": "moved differently",
    "ddp_skipping_a_step_on_one_rank": "steps taken is 24 on rank 0 and 23 on rank 1",
    "ddp_stepped_with_a_closure": "weight_decay is 0 on rank 0 and 0.1 on rank 1",
    "own_all_reduce_without_a_broadcast": "4 parameters began with different values",
    "second_optimizer_with_another_rate": "lr is 0.02 on rank 0 and 0.03 on rank 1",
    "zero_redundancy_with_another_rate": "lr is 0.01 on rank 0 and 0.02 on rank 1",
    "zero_redundancy_resumed_on_one_rank": "the optimizer's step is 2 on rank 0 and 12 on rank 1",
    "ddp_with_another_clipping": "rank 1 scales its gradients by 2 against rank 0",
    "ddp_with_another_accumulation": "the optimizer's step is 2 on rank 0 and 1 on rank 1",
    "diloco_with_another_outer_rate": "lr is 0.7 on rank 0 and 0.5 on rank 1",
    "a_compiled_step_with_another_rate": "lr is 0.01 on rank 0 and 0.02 on rank 1",
    "fsdp2_with_another_rate": "lr is 0.01 on rank 0 and 0.02 on rank 1",
    "fsdp2_resumed_on_one_rank": "the optimizer's step is 1 on rank 0 and 11 on rank 1",
    "fsdp2_with_a_schedule_that_parts_in_the_last_step": "lr is 0.01 on rank 0 and 0.001 on rank 1",
    "fsdp1_with_another_rate": "lr is 0.01 on rank 0 and 0.02 on rank 1",
    "ddp_with_clipping_accumulation_and_a_checkpoint_on_one_rank": None,
    "other_rounding": None,
    "other_rounding_in_matrix_products": None,
    "a_step_compiled_whole": None,
    "skipped_by_a_grad_scaler": None,
    "uneven_inputs": None,
    "post_local_sgd": None,
    "weights_averaged_before_every_step": None,
    "local_steps_between_shared_ones": None,
    "diloco": None,
    "experts_that_ddp_ignores": None,
    "terms_of_a_sum": None,
    "a_sweep_of_rates": None,
    "zero_redundancy": None,
    "zero_redundancy_that_parts_an_lstms_biases": None,
    "zero_redundancy_with_gradual_unfreezing": None,
    "fsdp1_with_gradual_unfreezing": None,
    "several_optimizers": None,
    "fsdp2": None,
    "fsdp1": None,
    "drift_that_is_allowed": None,
}
FOUR_RANKS = {
    "hsdp_disturbed": "moved differently under the same gradients on ranks 1 and 3",
    "pipeline_with_another_rate_in_a_stage": "lr is 0.02 on rank 2 and 0.03 on rank 3",
    "hsdp": None,
    "hsdp_whose_replicas_train_alone": None,
    "pipeline": None,
    "post_local_sgd": None,
}
TRAINER = {
    "trainer": None,
    "trainer_resumed_where_the_checkpoint_is": "the optimizer's step is 5 on rank 0 and 2 on rank 1",
}
DEEPSPEED = {
    "zero1": None,
    "zero2": None,
    "zero3": None,
    "zero2_with_another_rate": "lr is 0.01 on rank 0 and 0.02 on rank 1",
    "zero3_with_another_rate": "lr is 0.01 on rank 0 and 0.02 on rank 1",
}


def run_all(folder, size, names):
    """For each name, how it ended on each rank."""
    command = [sys.executable, "-m", "tests.distributed.drifting", folder, *names]
    shared = {**os.environ, **ENVIRONMENT, "PYTHONPATH": str(ROOT), "WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1"}
    shared |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "TORCHDYNAMO_DISABLE": "0"}
    with contextlib.ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("a")), []
        for rank in range(size):
            processes.append(subprocess.Popen(command, env=shared | {"RANK": str(rank)}, stdout=log, stderr=log))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        wait_until(lambda: any(statuses := [each.poll() for each in processes]) or None not in statuses, 600)
        assert [process.returncode for process in processes] == [0] * size, (folder / "log").read_text()
    assert "no longer checked" not in (folder / "log").read_text()
    ends = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
    return {name: [end[name] for end in ends] for name in names}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    frameworks = [*TRAINER, *(DEEPSPEED if importlib.util.find_spec("deepspeed") else ())]
    return run_all(tmp_path_factory.mktemp("drift"), 2, [*TWO_RANKS, *frameworks])


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    return run_all(tmp_path_factory.mktemp("drift"), 4, list(FOUR_RANKS))


def assert_ended(ends, complaint):
    for end in ends:
        assert end["is_clean"]
        if complaint is None:
            assert end["error"] is None
        else:
            assert complaint in (end["error"] or "") and "allow_drift=True" in end["error"]


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "complaint"), (TWO_RANKS | TRAINER | DEEPSPEED).items())
def test_every_rank_fails_if_two_drift_and_only_then(two_ranks, name, complaint):
    if name not in two_ranks:
        pytest.skip("needs DeepSpeed: make setup-heavy")
    assert_ended(two_ranks[name], complaint)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["ddp_with_another_rate", "ddp_disturbed_late"])
def test_a_long_job_is_stopped_before_its_end(two_ranks, name):
    assert all(end["steps"] < 200 for end in two_ranks[name])


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "complaint"), FOUR_RANKS.items())
def test_a_rank_is_held_only_to_its_own_replicas(four_ranks, name, complaint):
    assert_ended(four_ranks[name], complaint)


ONE_STEP = """
import sys, torch, torch.distributed as dist
dist.init_process_group()
model = torch.nn.Linear(4, 4)
dist.broadcast(model.weight.data, 0)
model(torch.randn(8, 4)).square().mean().backward()
dist.all_reduce(model.weight.grad)
torch.optim.SGD([model.weight], lr=float(sys.argv[2])).step()
"""


@pytest.fixture
def launch_two(tmp_path, stack):
    def launch(*options):
        (tmp_path / "new.py").write_text(ONE_STEP)
        (tmp_path / "old.py").write_text(ONE_STEP + "# as it was last week")
        first = Launcher(tmp_path, "--nnodes", 2, *options, "new.py", "--lr", 0.1, "--hub-token", "hf_first")
        stack.callback(first.close)
        second = Launcher(tmp_path, "--join", first.ticket, *options, "old.py", "--lr", 0.2, "--hub-token", "hf_second")
        stack.callback(second.close)
        return first, second

    return launch


def test_every_launcher_fails_for_drift_in_a_jobs_only_step_and_says_what_differs(launch_two):
    for launcher in launch_two():
        error = launcher.finish(1).err
        assert "the optimizer's lr is 0.1 on rank 0 and 0.2 on rank 1" in error and "give --allow-drift" in error
        assert "the script differs; --lr is 0.1 on rank 0 and 0.2 on rank 1; --hub-token differs" in error
        assert "hf_" not in error


@pytest.mark.heavy
def test_allow_drift_switches_the_check_off(launch_two):
    for launcher in launch_two("--allow-drift"):
        launcher.finish(0)
