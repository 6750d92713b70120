"""The two builds, and processes that run one of them."""

import concurrent.futures
import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
# It has version 1 of every format. A release that adds a format version adds its commit here.
RELEASE = "567e920"


def has_release():
    return subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT, capture_output=True).returncode == 0


def install_release():
    """Build it from the git history, once for each virtual environment."""
    folder = Path(sys.prefix, f"p2psync-{RELEASE}")
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=sys.prefix) as source:
                archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True)
                subprocess.run(["tar", "-x"], cwd=source, input=archive.stdout, check=True)
                pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
                subprocess.run([*pip, "--no-build-isolation", "--target", "built", "."], cwd=source, check=True)
                Path(source, "built").rename(folder)
    return folder


@dataclass(frozen=True)
class Build:
    folder: Path
    """Holds its package."""

    def environment(self, *more_paths):
        return {"PYTHONPATH": os.pathsep.join(map(str, [*more_paths, self.folder, ROOT])), "PYTHONSAFEPATH": "1"}


class Process:
    """`process.name(...)` calls that function of a module in `tests.compat.programs`, on one of the builds."""

    def __init__(self, build, program, *more_paths):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.compat.programs", program, build.folder],
            env=os.environ | build.environment(*more_paths),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )
        self._calls = concurrent.futures.ThreadPoolExecutor(1)

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.begin(name, *args, **kwargs).result()

    def begin(self, name, /, *args, **kwargs):
        """Start a call, and return its future."""
        return self._calls.submit(self._call, name, args, kwargs)

    def _call(self, *call):
        pickle.dump(call, self._process.stdin)
        self._process.stdin.flush()
        result, failure = pickle.load(self._process.stdout)
        if failure is not None:
            raise Failed(failure)
        return result

    def close(self):
        with self._process:
            os.killpg(self._process.pid, signal.SIGTERM)  # hivemind's daemon then removes its socket
        self._calls.shutdown(cancel_futures=True)


class Failed(Exception):
    """A call raised. The message is its traceback."""
