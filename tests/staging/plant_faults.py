"""Shows that the tests catch each synchronisation fault: `python -m tests.staging.plant_faults`.

It plants the faults in a copy of the source, builds that, and expects the named test to pass with the fault
switched off and to fail with it on. All the faults share one build, each behind an environment variable.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
GATHER, SCATTER = "direction_ == Direction::kGather", "direction_ == Direction::kScatter"
ORDER = "job.device.order_after(job.caller);"


class Fault(NamedTuple):
    name: str
    file: str
    statement: str  # what the fault leaves out
    when: str
    test: str
    instead: str = ""


FAULTS = [
    Fault(
        "no wait for the producer",
        "transfer.cpp",
        ORDER,
        GATHER,
        "test_gather_waits_for_the_callers_queued_writes[fake-pinned-side]",
    ),
    Fault(
        "a read before the copy ends",
        "transfer.cpp",
        "flight->device.wait(slot);",
        GATHER,
        "test_the_buffer_is_complete_when_gather_returns_and_tensors_may_change[fake-ring-side]",
    ),
    Fault(
        "early reuse of a slot",
        "transfer.cpp",
        "retire(slot);",
        SCATTER,
        "test_a_slot_is_not_refilled_before_the_device_has_read_it[fake-ring-side]",
    ),
    Fault(
        "no ordering of the consumer",
        "transfer.cpp",
        "retire((batches + i) % kSlots);",
        SCATTER,
        "test_any_stream_sees_the_new_bytes_when_scatter_returns[fake-pinned-side]",
        instead="in_flight_[i].reset();",
    ),
    Fault(
        "overwriting under an earlier reader",
        "transfer.cpp",
        ORDER,
        SCATTER,
        "test_scatter_does_not_overwrite_under_the_callers_queued_reads[fake-pinned-side]",
    ),
    Fault(
        "no current context",
        "context.cpp",
        "driver_.cuCtxPushCurrent_v2(context.handle_);",
        "true",
        "test_threads_can_share_a_stager[fake-pinned]",
    ),
]

# The self-check would notice most faults first and fall back to torch, which is its job but not the question.
NO_SELF_CHECK = """
import sys, pytest
from p2psync._staging import self_check
self_check.round_trip_matches = lambda *args, **options: True
sys.exit(pytest.main(sys.argv[1:]))
"""


def plant(folder):
    for number, fault in enumerate(FAULTS):
        path = folder / "csrc/cuda" / fault.file
        source = path.read_text()
        assert source.count(fault.statement) == 1, f"{fault.file} has changed: {fault.statement}"
        switch = f'getenv("FAULT_{number}") && {fault.when}'
        planted = f"{{ if ({switch}) {{ {fault.instead} }} else {fault.statement} }}"
        path.write_text("#include <stdlib.h>\n" + source.replace(fault.statement, planted))


def run_tests(folder, faults, **environment):
    tests = [f"tests/staging/test_ordering.py::{fault.test}" for fault in faults]
    command = [sys.executable, "-c", NO_SELF_CHECK, "-q", *tests]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def main(folder):
    for name in ("csrc", "p2psync", "tests/staging"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "tests/__init__.py"):
        shutil.copy(ROOT / name, folder / name)
    plant(folder)
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "--inplace"], cwd=folder, check=True)

    control = run_tests(folder, FAULTS)
    assert control.returncode == 0, f"the tests fail without a fault:\n{control.stdout}{control.stderr}"
    for number, fault in enumerate(FAULTS):
        result = run_tests(folder, [fault], **{f"FAULT_{number}": "1"})
        symptom = "CUDA_ERROR_INVALID_CONTEXT" if fault.file == "context.cpp" else "bytes differ"
        assert result.returncode == 1 and symptom in result.stdout, f"missed {fault.name}:\n{result.stdout}"
        print(f"caught {fault.name}: {symptom}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
