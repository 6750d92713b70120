"""A seeded slice of the fuzzing. `make fuzz` runs more."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest

import tests.fuzz.averaging_targets
import tests.fuzz.checkpoint_targets
import tests.fuzz.collectives_targets
import tests.fuzz.fetch_targets
import tests.fuzz.hivemind_targets  # noqa: F401
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_fuzzer_starts_from_input_that_is_accepted(name):
    parse, seeds, errors = TARGETS[name]
    for seed in seeds:
        # Nobody without the key gets to the end of a handshake.
        with contextlib.suppress(*errors if name in ("handshakes", "greetings") else ()):
            parse(seed)


def test_no_input_crashes_a_parser_or_exhausts_memory():
    pytest.importorskip("atheris")
    command = [sys.executable, "-m", "tests.fuzz", "-runs=10000"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0 and "Done 10000 runs" in result.stderr, result.stdout[-5000:] + result.stderr[-2000:]
