"""Hosts with an OpenSSH server and this checkout's p2psync."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from netlab import SshServer
from tests.lab.sites import require

BARE_PATH = "/usr/bin:/bin:/usr/sbin"


def install(folder):
    """A folder that has a `p2psync` command."""
    (programs := folder / "bin").mkdir(exist_ok=True)
    root = str(Path(__file__).parents[2])
    code = f"#!{sys.executable}\nimport sys\nsys.path.insert(0, {root!r})\nfrom p2psync._cli import main\nmain()\n"
    (programs / "p2psync").write_text(code)
    (programs / "p2psync").chmod(0o755)
    return programs


def processes(site):
    return {int(pid) for pid in subprocess.check_output(["ip", "netns", "pids", site.ns]).split()}


def command_lines(pids):
    """Of those that have not ended since they were listed, as a login may at any moment."""
    found = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            found[pid] = psutil.Process(pid).cmdline()
    return {pid: words for pid, words in found.items() if words}


class Machines:
    """A home, and rented containers whose only open port is SSH."""

    def __init__(self, internet, nat="symmetric"):
        require("ssh", "sshd")
        self.internet, self.folder = internet, internet.lab.dir
        self.programs = install(self.folder)
        self.home = internet.site(nat)
        self.sites = {}

    def rent(self, *nat, installed=True, ipv6=False, **options):
        """With no NAT, a public host."""
        site = self.internet.site(*nat, link=None, ipv6=ipv6, **({"ports": {41022: 22}} if nat else {}))
        path = f"{self.programs}:{BARE_PATH}" if installed else BARE_PATH
        server = SshServer(site, port=41022 if nat else 22, environment={"PATH": path}, **options)
        self.ssh, self.sites[server] = server.ssh, site
        return server

    def command(self, *arguments, options=()):
        ssh = shlex.join([*self.ssh, *options])
        return [str(self.programs / "p2psync"), "copy", "--json", "-e", ssh, *map(str, arguments)]

    def environment(self, **variables):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("SSH_", "DISPLAY"))}
        return kept | {"XDG_CACHE_HOME": str(self.folder / "cache"), **variables}

    def start(self, *arguments, options=(), **variables):
        """At home, with no terminal."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = self.command(*arguments, options=options)
        return self.home.spawn(*command, env=self.environment(**variables), start_new_session=True, **pipes)

    def are_idle(self):
        return not processes(self.home) and all(processes(s) == {one.process.pid} for one, s in self.sites.items())
