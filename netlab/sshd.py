"""A real OpenSSH server on a host of the lab."""

from __future__ import annotations

import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence

from netlab.host import Host
from netlab.namespace import LabError, run

# The server sees accounts of its own, in a private mount namespace. Nothing of this machine's is read or changed.
_START = (
    'mount --bind "$0/passwd" /etc/passwd && mount --bind "$0/shadow" /etc/shadow && mount -t tmpfs none /run && '
    'mkdir /run/sshd && exec "$1" -D -f "$0/sshd_config" -E "$0/log"'
)


class SshServer:
    """Lets root in with the lab's key, or with a password if it has one. Its limits are OpenSSH's defaults.

    From any host of the lab, `[*server.ssh, server.name, COMMAND]` logs in and reads none of the user's own files.
    """

    def __init__(
        self,
        host: Host,
        *,
        port: int = 22,
        settings: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        password: str | None = None,
        shell: str = "/bin/bash",
    ) -> None:
        """`port` is the public one that leads to the host's port 22. `settings` are lines for sshd_config."""
        if not (sshd := shutil.which("sshd", path="/usr/sbin:/usr/bin")):
            raise LabError("an SSH server needs the package openssh-server")
        lab = host.lab
        self.name = next(name for name, other in lab.hosts.items() if other is host)
        self.folder = lab.dir / f"sshd-{self.name}"
        self.home, self.key, self.config = self.folder / "home", lab.dir / "ssh_key", lab.dir / "ssh_config"
        self.ssh = ["ssh", "-F", str(self.config)]
        self.home.mkdir(parents=True)
        for key in (self.key, host_key := self.folder / "host_key"):
            if not key.exists():
                run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(key))

        hashed = run("openssl", "passwd", "-6", "-stdin", stdin=password).strip() if password else "*"
        accounts = f"root:x:0:0::{self.home}:{shell}\nsshd:x:999:65534::/run/sshd:/usr/sbin/nologin\n"
        (self.folder / "passwd").write_text(accounts)
        (self.folder / "shadow").write_text(f"root:{hashed}:::::::\n")
        variables = " ".join(f'"{name}={value}"' for name, value in (environment or {}).items())
        lines = [
            *settings,
            *([f"SetEnv {variables}"] if variables else []),
            f"HostKey {host_key}",
            f"AuthorizedKeysFile {'none' if password else self.key.with_suffix('.pub')}",
            f"PasswordAuthentication {'yes' if password else 'no'}",
            *("KbdInteractiveAuthentication no", "PermitRootLogin yes", "StrictModes no", "PidFile none"),
            "Subsystem sftp internal-sftp",
        ]
        (self.folder / "sshd_config").write_text("\n".join(lines) + "\n")
        (known := self.folder / "known_hosts").write_text(f"{self.name} {host_key.with_suffix('.pub').read_text()}")
        with self.config.open("a") as config:
            config.write(
                f"Host {self.name}\nHostName {host.public_ip}\nPort {port}\nUser root\nIdentityFile {self.key}\n"
                f"IdentityAgent none\nHostKeyAlias {self.name}\nUserKnownHostsFile {known}\n"
            )

        private = ["unshare", "--mount", "--propagation", "private"]
        self.process = host.spawn(*private, "sh", "-c", _START, str(self.folder), sshd, stdin=subprocess.DEVNULL)
        while not host.run("ss", "-Hltn", "sport = 22"):
            if self.process.poll() is not None:
                raise LabError(f"sshd did not start:\n{self.log}")
            time.sleep(0.02)

    @property
    def log(self) -> str:
        return path.read_text() if (path := self.folder / "log").exists() else ""

    @property
    def logins(self) -> int:
        """How many have succeeded so far."""
        return self.log.count("Accepted ")
