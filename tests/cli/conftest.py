import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Cli:
    """Runs the real command in a scratch folder, and ends what it started."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def start(self, *args, env=None, **popen):
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "p2psync", *map(str, args)]
        self.processes.append(subprocess.Popen(command, cwd=self.folder, env=environment, text=True, **pipes, **popen))
        return self.processes[-1]

    def run(self, *args, stdin="", code=0, **options):
        process = self.start(*args, **options)
        out, err = process.communicate(stdin)
        assert process.returncode == code, err
        assert "Traceback" not in err
        return subprocess.CompletedProcess(args, code, out, err)

    def fails(self, *args, code=1, **options):
        """The one message of an expected failure."""
        done = self.run(*args, code=code, **options)
        assert done.stdout == ""
        assert done.stderr.count("p2psync: error: ") == 1, done.stderr
        return done.stderr.partition("p2psync: error: ")[2]

    def serve(self, *args, command="serve", **options):
        """The process, and the first line that it printed."""
        process = self.start(command, *args, "--listen", "127.0.0.1:0", **options)
        line = process.stdout.readline().strip()
        assert line, process.stderr.read()
        return process, line


@pytest.fixture
def cli(tmp_path):
    cli = Cli(tmp_path)
    yield cli
    for process in cli.processes:
        with process:
            process.kill()
