import contextlib
import os

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.compat.builds import RELEASE, ROOT, Build, Process, has_release, install_release


@pytest.fixture(scope="package")
def builds():
    if not has_release():
        stop = pytest.fail if os.environ.get("P2PSYNC_REQUIRE_LAB") == "1" else pytest.skip
        stop(f"the git history lacks the release, {RELEASE}: run `git fetch --unshallow`")
    return {"old": Build(install_release()), "new": Build(ROOT)}


@pytest.fixture(scope="package")
def _processes():
    with contextlib.ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def process(builds, _processes, stack):
    """A build's process for a program. It outlives the test, and what the test opens in it does not."""
    package, started = _processes

    def get(build, program="library", *more_paths):
        if (build, program) not in started:
            new = Process(builds[build], program, *more_paths)
            started[build, program] = package.enter_context(contextlib.closing(new))
        stack.callback(started[build, program].reset)
        return started[build, program]

    return get


@pytest.fixture(params=[("old", "new"), ("new", "old")], ids=" to ".join)
def pair(request):
    """The names of the sending build and of the receiving one."""
    return request.param


@pytest.fixture
def peers(pair, process):
    return [process(build) for build in pair]
