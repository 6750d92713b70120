"""Torch's backend-neutral tests, from the installed torch, against our backend.

    python -m tests.distributed.torchs_suite [PATTERN...]

Each test gets four new ranks, which are forked from this process after its imports. It prints the counts, and exits
with 1 if a test fails that is not in `DIFFERENT`, or passes though it is.
"""

import collections
import datetime
import fnmatch
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import unittest
import warnings
from multiprocessing.connection import wait
from pathlib import Path

TESTS = "torch.testing._internal.distributed.distributed_test"
SIZE, LIMIT_S = 4, 120
# The tests choose by the backend's name. Under MPI's, those of all_to_all on the CPU run too.
POSING_AS = "gloo", "mpi"

# What a test takes for granted that is not so with our backend.
_WORDING = "it raises as it should, but the test wants gloo's very words"
DIFFERENT = {
    "test_get_backend": "the backend's name is p2psync",
    "test_monitored_barrier_failure_order": _WORDING,
    "test_monitored_barrier_gloo": _WORDING,
    "test_monitored_barrier_gloo_rank_0_timeout": _WORDING,
    "test_monitored_barrier_gloo_subgroup": _WORDING,
    "test_monitored_barrier_wait_all_ranks": _WORDING,
}


def load(backend):
    os.environ["BACKEND"] = backend
    sys.modules.pop(TESTS, None)
    tests = vars(importlib.import_module(TESTS))
    return type("Suite", (tests["TestDistBackend"], tests["DistributedTest"]._DistTestBase), {})


def call(suite, name, rank):
    """Returns how it went, and why."""
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.common_utils import set_rng_seed

    case = suite(name)
    case.rank = rank
    set_rng_seed()
    try:
        getattr(suite, name)(case)
    except unittest.SkipTest as skip:
        return "skipped", str(skip)
    except SystemExit as ending:
        reasons = {skip.exit_code: skip.message for skip in TEST_SKIPS.values()}
        return ("skipped", reasons[ending.code]) if ending.code in reasons else ("failed", traceback.format_exc())
    except Exception:
        return "failed", traceback.format_exc()
    return "passed", ""


def as_rank(suite, name, rank, tickets, outcomes):
    import torch.distributed as dist

    import p2psync.distributed

    node, timeout = p2psync.Node(listen="127.0.0.1:0"), datetime.timedelta(seconds=LIMIT_S)
    for _ in range((SIZE - 1) * (rank == 0)):
        tickets.put(node.ticket)
    place = {"join": tickets.get(), "rank": rank} if rank else {"world_size": SIZE}
    p2psync.distributed.init_process_group(node, **place, timeout=timeout)
    assert dist.get_backend() == "p2psync"
    outcomes.send(call(suite, name, rank))
    time.sleep(LIMIT_S)  # the others may need this machine until they are done


def forked(targets):
    """Each is given a pipe for its outcome. Returns the first that is no pass, or a pass."""
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    try:
        for target, *arguments in targets:
            ours, theirs = context.Pipe(duplex=False)
            pipes.append(ours)
            processes.append(context.Process(target=target, args=(*arguments, theirs)))
            processes[-1].start()
            theirs.close()
        while pipes:
            if not (ready := wait(pipes, LIMIT_S)):
                return "failed", f"it hung for {LIMIT_S} s"
            pipes.remove(ready[0])
            if (outcome := ready[0].recv())[0] != "passed":
                return outcome
        return outcome
    except EOFError:
        return "failed", "a rank died"
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def run(suites, name):
    reasons = [getattr(getattr(suite, name), "__unittest_skip_why__", None) for suite in suites]
    if all(reasons):
        return "skipped", reasons[0]
    suite = suites[reasons.index(None)]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        for part in ("barrier", "test_dir"):
            Path(folder, part).mkdir()
        # One that needs a GPU says so before it asks for a group, and then needs no job.
        if (outcome := forked([(lambda pipe: pipe.send(call(suite, name, 0)),)]))[0] == "skipped":
            return outcome
        tickets = multiprocessing.get_context("fork").SimpleQueue()
        return forked([(as_rank, suite, name, rank, tickets) for rank in range(SIZE)])


def main(patterns):
    warnings.simplefilter("ignore")
    os.environ.update(WORLD_SIZE=str(SIZE), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    import torch._dynamo  # noqa: F401  # as each rank would in its first collective

    import p2psync.distributed  # noqa: F401

    suites = [*map(load, reversed(POSING_AS))][::-1]  # pickle finds only the classes of the one that was loaded last
    os.environ["BACKEND"] = "mpi"  # so that the tests of sub-groups are content with fewer than eight ranks
    counts, skips, surprises = collections.Counter(), collections.Counter(), []
    for name in dir(suites[0]):
        if name.startswith("test_") and any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ["*"]):
            outcome, why = run(suites, name)
            counts[outcome] += 1
            if outcome == "skipped":
                skips[why] += 1
            elif (outcome == "failed") != (name in DIFFERENT) or (name in DIFFERENT and "AssertionError" not in why):
                surprises.append(name)
                print(f"{name} has {outcome}, unexpectedly.\n{why}", flush=True)
            elif outcome == "failed":
                print(f"{name} has failed: {DIFFERENT[name]}", flush=True)
    for why, count in skips.most_common():
        print(f"{count:3} skipped: {why}")
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "skipped", "failed")))
    return int(bool(surprises) or not counts["passed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
