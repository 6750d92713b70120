"""The manual's code blocks run as they are written, in hosts of the lab."""

import itertools
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from bench.torchft_env import torchft_path
from netlab import SshServer
from tests.docs.pages import PAGES, ROOT, blocks, commands, fragments, programs
from tests.lab.ssh import BARE_PATH, install

pytestmark = pytest.mark.lab

TORCHFT = ROOT / "docs" / "torchft.md"
FRAMEWORKS = ROOT / "docs" / "frameworks.md"  # tests/frameworks runs its blocks
EXAMPLE_IP = "203.0.113.7"
BARRIER = "import torch.distributed as d; d.init_process_group(); d.barrier()"


@pytest.mark.parametrize("with_torchft", [False, True], ids=["most pages", "torchft"])
def test_python_blocks_run(lab, tmp_path, with_torchft):
    pages = [page for page in PAGES if (page == TORCHFT) == with_torchft and page != FRAMEWORKS]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*(torchft_path() if with_torchft else []), str(ROOT)])}
    with (tmp_path / "log").open("w+") as log:
        command = [sys.executable, "-m", "tests.docs.python_blocks", *map(str, pages)]
        status = lab.host("laptop").spawn(*command, cwd=tmp_path, env=environment, stdout=log, stderr=log).wait()
    output = (tmp_path / "log").read_text()
    assert status == 0, output[-4000:]
    assert output.count("ran a block") == sum(len(fragments(page)) for page in pages) > 0


class Terminals:
    """A host and a folder for each prompt. `TICKET` is the last one printed, and files are passed around."""

    def __init__(self, lab, folder):
        self._lab, self._folder = lab, folder
        self._ticket = None
        self._running, self._servers = {}, {}

    def _host(self, name):
        return self._lab.hosts.get(name) or self._lab.host(name)

    def run(self, machine, words):
        host = self._host(machine)
        words, _, redirected = " ".join(words).partition(" > ")
        words = words.replace(EXAMPLE_IP, host.ip).split()
        waits = words[1] in ("serve", "relay") or (words[1] != "doctor" and "--listen" in words)
        if words[1] == "bench" and "TICKET" not in words:
            words += ["--size", "20MB"]
        if words[1] == "serve":
            (self._folder / words[2]).mkdir(exist_ok=True)
            save_file({"w": torch.ones(1000)}, self._folder / words[2] / "model.safetensors")
        folder = self._folder
        if words[1] == "run":  # each machine has a disk of its own
            (folder := folder / machine).mkdir(exist_ok=True)
            script = self._folder / words[-1]
            (folder / words[-1]).write_text(script.read_text() if script.exists() else BARRIER)
        if "--base" in words:
            (base := self._folder / words[words.index("--base") + 1]).mkdir(parents=True, exist_ok=True)
            save_file({"w": torch.ones(1000)}, base / "model.safetensors")
        if "-o" in words:  # on another machine it would not be there yet
            words[words.index("-o") + 1] += f"-{len(list(self._folder.iterdir()))}"
        waiting = self._running.get("fetch") if "--to" in words else None
        if waits and (earlier := self._running.pop(machine, None)):
            earlier.terminate()
            earlier.wait()
        words = [self._ticket if word == "TICKET" else word for word in words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE if "--follow" in words else None}
        process = host.spawn(sys.executable, "-m", *words, cwd=folder, text=True, **pipes)
        if "--follow" in words:
            assert any("Wrote " in line for line in process.stderr)
            process.terminate()
        if not waits:
            assert process.wait(100) == 0, words[:2]
            assert words[1] != "run" or self._running["run"].wait(100) == 0
            return
        self._ticket = process.stdout.readline().strip()
        assert self._ticket.startswith("p2ps1"), words[:2]
        self._running[machine] = self._running[words[1]] = process
        if redirected:
            (self._folder / redirected).write_text(self._ticket)
        if waiting is not None:
            assert waiting.wait(100) == 0

    def run_copy(self, words):
        """Each host that it names gets an SSH server, and the source a checkpoint."""
        programs, folders = install(self._lab.dir), []
        for host, _, path in (word.rpartition(":") for word in words[2:4]):
            if host and host not in self._servers:
                self._servers[host] = SshServer(self._lab.host(host), environment={"PATH": f"{programs}:{BARE_PATH}"})
            folders.append((self._servers[host].home if host else self._folder) / path)
        (saved := folders[0] / "checkpoint-1").mkdir(parents=True, exist_ok=True)
        save_file({"w": torch.ones(1000)}, saved / "model.safetensors")
        command = [str(programs / "p2psync"), *words[1:], "-e", f"ssh -F {self._lab.dir}/ssh_config"]
        host = self._host("local")
        process = host.spawn(*command, cwd=self._folder, stdout=subprocess.PIPE, text=True)
        assert process.stdout.readline().startswith("Wrote ") and any(folders[1].rglob("model.safetensors"))
        if "--follow" in words:
            process.terminate()
        assert process.wait(100) == 0

    def run_on_hosts(self, words):
        programs, hosts = (
            install(self._lab.dir),
            [after for word, after in itertools.pairwise(words) if word == "--host"],
        )
        for host in hosts:
            variables = {"PATH": f"{programs}:{BARE_PATH}", "PYTHONPATH": str(ROOT)}
            SshServer(self._lab.host(host.partition(":")[0]), environment=variables)
        (self._folder / words[-1]).write_text(BARRIER)
        command = [str(programs / "p2psync"), "run", "-e", f"ssh -F {self._lab.dir}/ssh_config", *words[2:]]
        assert self._host("local").spawn(*command, cwd=self._folder).wait(100) == 0

    def run_program(self, machine, words):
        """Given no ticket, it prints one and serves. Given one, it fetches, and then says at which step it is."""
        host = self._host(machine)
        arguments = [self._ticket if word == "TICKET" else word for word in words[1:]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = host.spawn(sys.executable, "-u", *arguments, cwd=self._folder, text=True, **pipes)
        if "TICKET" in words:
            assert any(line.startswith("at step") for line in process.stdout), words
        else:
            self._ticket = process.stdout.readline().strip()
            assert self._ticket.startswith("p2ps1"), words


def has_commands(page):
    lines = (words for block in blocks(page, "console") for _, words in commands(block))
    return bool(programs(page)) or any(words[0] == "p2psync" for words in lines)


@pytest.mark.parametrize("page", [*filter(has_commands, PAGES)], ids=lambda page: page.name)
def test_commands_run(lab, tmp_path, page):
    terminals = Terminals(lab, tmp_path)
    for name, program in programs(page).items():
        (tmp_path / name).write_text(program)
        assert any(name in words for block in blocks(page, "console") for _, words in commands(block))
    for block in blocks(page, "console"):
        forwarded = "ssh " in block  # to the same port, so both ends see one loopback. tests/lab has the real thing.
        for machine, words in commands(block):
            if words[:2] == ["p2psync", "copy"]:
                terminals.run_copy(words)
            elif "--host" in words:
                terminals.run_on_hosts(words)
            elif words[0] == "p2psync":
                terminals.run("home" if forwarded else machine, words)
            elif words[0] == "python" and words[1] in programs(page):
                terminals.run_program(machine, words)
