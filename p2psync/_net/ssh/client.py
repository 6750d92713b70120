"""Running the user's `ssh`, with the options that a login of ours needs and no others."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from p2psync._errors import Blame, UnreachableError
from p2psync._net.ssh import remote_shell
from p2psync._net.ssh.prompts import Asker, Prompts
from p2psync._text import printable

# What a config may hold for the user's own sessions, and would spoil a stream of bytes. scp turns the same off.
# With -v, ssh tells how and when it was let in.
_FOR_A_STREAM = ["-T", "-x", "-a", "-v", "-oClearAllForwardings=yes", "-oPermitLocalCommand=no", "-oControlMaster=no"]
_FOR_A_STREAM += ["-oCompression=no"]
# The same, for options that an older ssh does not know.
_IF_SET = {"remotecommand": "none", "sessiontype": "default", "stdinnull": "no", "forkafterauthentication": "no"}
# Unless the config says otherwise, ssh would wait for a dead network for ever, even once we have been killed.
_IF_UNSET = {"connecttimeout": ("none", "30"), "serveraliveinterval": ("0", "15")}
# Of those that the config allows, further logins prefer these. The default key exchange takes ten times the CPU time.
_CHEAP = {"kexalgorithms": ("curve25519-sha256",), "ciphers": ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com")}
_CONFIG_S = 20
# Before OpenSSH 8.5 a server's question looks like any other, so it could ask for a key's passphrase and be given it.
_SERVER_CAN_POSE = re.compile(r"^OpenSSH_([0-7]\.|8\.[0-4])", re.MULTILINE)
# Ctrl-C is for us, and we may need the connection to wind up.
_DEAF = ["/bin/sh", "-c", 'trap "" INT QUIT HUP; exec "$@"', "sh"]


@dataclass
class Process:
    """A running ssh. `sock` is its standard input and output."""

    popen: subprocess.Popen[bytes]
    sock: socket.socket
    asker: Asker


class Client:
    """The way to one host. Making one starts no connection."""

    def __init__(self, host: str, *, ssh: str | None = None, remote_command: str | None = None) -> None:
        """`host` is from `parse_host` or `parse_place`. Raises `ValueError` if `ssh` is no command."""
        self.host, self.remote_command = host, remote_command
        try:
            program, *words = shlex.split("ssh" if ssh is None else ssh)
        except ValueError:
            raise ValueError("--ssh takes a command, such as 'ssh -p 2222', with its quotes in pairs") from None
        self.command = [os.path.expanduser(program), *words]
        self.config, release = self._read_config()
        """As OpenSSH has it for this host. Empty if the command is something else, which is then given no options."""
        self._prompts = Prompts(remembers=not _SERVER_CAN_POSE.search(release))
        self._running: list[Process] = []

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._running.copy():
            self.end(process)
            process.sock.close()
        self._prompts.close()

    @property
    def hostname(self) -> str | None:
        """What ssh connects to, unless it goes through another machine."""
        return None if {"proxyjump", "proxycommand"} & self.config.keys() else self.config.get("hostname")

    @property
    def account(self) -> tuple[str | None, ...]:
        """Equal for two names of one user at one server, as far as the config tells."""
        route = "user", "hostname", "port", "proxyjump", "proxycommand"
        is_by_name = not self.config or "proxycommand" in self.config  # such a command may be given the name itself
        return self.host if is_by_name else None, *map(self.config.get, route)

    def start(self, *arguments: str) -> Process:
        """Begin to log in and run `p2psync ARGUMENTS`, and return at once. The user may be asked for a password."""
        # sshpass answers on a terminal of its own.
        is_ours = Prompts.can_reach_user() and os.path.basename(self.command[0]) != "sshpass"
        command = remote_shell.start(arguments, self.remote_command)
        return self._spawn([*self._options(), self.host, command], Asker(may_ask_user=True), takes_prompts=is_ours)

    def start_further(self, *, port: int = 0, command: str = "") -> Process:
        """A connection of its own, to a port on the host's loopback or to a command. It asks the user nothing."""
        options = [*self._options(), "-S", "none", "-oNumberOfPasswordPrompts=1"] if self.config else []
        for name, cheap in _CHEAP.items():
            if allowed := self.config.get(name):
                options.append(f"-o{name}={','.join(sorted(allowed.split(','), key=lambda one: one not in cheap))}")
        for name in self.config.keys() & {"pubkeyacceptedalgorithms", "pubkeyacceptedkeytypes"}:
            untouched = [one for one in self.config[name].split(",") if "sk-" not in one]  # not a security key's
            options.append(f"-o{name}={','.join(untouched)}")
        target = [self.host, command] if command else ["-W", f"127.0.0.1:{port}", self.host]
        takes_prompts = os.path.basename(self.command[0]) != "sshpass"
        return self._spawn([*options, *target], Asker(may_ask_user=False), takes_prompts=takes_prompts)

    def end(self, process: Process) -> None:
        """Its far end then sees the end of its input. The socket is left to its reader."""
        if process in self._running:
            self._running.remove(process)
            self._prompts.forget(process.asker)
            if process.popen.poll() is None:
                # A further login leads a group, which has ssh in it even if the command is a wrapper.
                (os.kill if process.asker.may_ask_user else os.killpg)(process.popen.pid, signal.SIGKILL)
            with process.popen:  # closes its pipe, and reaps it
                pass

    def _options(self) -> list[str]:
        if not self.config:
            return []
        unwanted = [f"-o{name}={value}" for name, value in _IF_SET.items() if self.config.get(name, value) != value]
        missing = [f"-o{name}={value}" for name, (unset, value) in _IF_UNSET.items() if self.config.get(name) == unset]
        return [*_FOR_A_STREAM, *unwanted, *missing]

    def _read_config(self) -> tuple[dict[str, str], str]:
        """Also what it says of its release. git tells OpenSSH from other programs in the same way."""
        with self._naming_failure(), contextlib.suppress(subprocess.TimeoutExpired):
            asked = [*self.command, "-v", "-G", self.host]
            done = subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CONFIG_S, check=False)
            config = dict(line.partition(" ")[::2] for line in os.fsdecode(done.stdout).splitlines())
            if done.returncode == 0 and "hostname" in config:
                return config, os.fsdecode(done.stderr)
        return {}, ""

    def _spawn(self, arguments: Sequence[str], asker: Asker, *, takes_prompts: bool) -> Process:
        ours, theirs = socket.socketpair()
        with theirs, self._naming_failure(), contextlib.ExitStack() as on_error:
            on_error.enter_context(ours)
            popen = subprocess.Popen(
                [*_DEAF, *self.command, *arguments],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.PIPE,
                env=os.environ | (self._prompts.environment(asker) if takes_prompts else {}),
                start_new_session=not asker.may_ask_user,  # away from the terminal
            )
            on_error.pop_all()
        ours.setblocking(False)
        asker.give_up = popen.kill
        self._running.append(process := Process(popen, ours, asker))
        return process

    @contextlib.contextmanager
    def _naming_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Install OpenSSH's client, or name another program with --ssh."
            text = f"cannot run {printable(self.command[0])}: {error.strerror}. {remedy}"
            raise UnreachableError(text, blame=Blame.LOCAL) from None
