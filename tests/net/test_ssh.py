"""What `p2psync copy` decides without a real connection."""

import os
import subprocess
import sys

import pytest
import trio
import trio.testing

from p2psync._errors import ProtocolError
from p2psync._net.ssh import remote_shell
from p2psync._net.ssh.client import Client
from p2psync._net.ssh.frames import Frame, Gate, Kind
from p2psync._net.ssh.further_logins import FurtherLogins
from p2psync._net.ssh.login import Login
from p2psync._net.ssh.mux import Mux
from p2psync._net.ssh.place import parse_place


@pytest.mark.parametrize(
    ("text", "host", "path"),
    [
        ("gpu1:models/a:b", "gpu1", "models/a:b"),
        ("me@corp@gpu-1.example.org:~/x", "me@corp@gpu-1.example.org", "~/x"),
        ("root@[2001:db8::7]:/x", "root@2001:db8::7", "/x"),
        ("gpu1:", "gpu1", "./"),
        ("./12:30", None, "./12:30"),
        ("/a@b:c", None, "/a@b:c"),
        ("me@home", None, "me@home"),
    ],
)
def test_places_are_read_as_scp_reads_them(text, host, path):
    assert parse_place(text) == (host, path)


@pytest.mark.parametrize("text", ["", "-oProxyCommand=x:y", "-l@host:y", "me@-x:y", "a b:y", "$(x):y", "ssh://h:22/x"])
def test_what_ssh_or_its_shell_could_misread_is_refused(text):
    with pytest.raises(ValueError, match=r"empty|not the name of a host|URL"):
        parse_place(text)


def test_the_remote_command_has_nothing_that_shells_read_differently():
    command = remote_shell.start(["copy-end", "0"], None)
    assert command.count("'") == 2 and not set(command) & set("\\!\n")


def test_the_login_shells_environment_is_used_and_its_files_get_none_of_our_input(tmp_path):
    (tmp_path / "p2psync").write_text('#!/bin/sh\necho "$HF_HOME" "$@"; cat\n')
    (tmp_path / "p2psync").chmod(0o755)
    (tmp_path / ".bash_profile").write_text('PATH=$HOME:$PATH\nexport HF_HOME="it\'s\nhere"\nprintf noise\n')
    environment = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "SHELL": "/bin/bash"}
    command = ["sh", "-c", remote_shell.start(["end"], None)]
    assert subprocess.check_output(command, env=environment, input=b"secret") == b"it's\nhere end\nsecret"


# Stands in for an ssh that logs in with hardware or with a second factor, which the lab lacks.
FAKE_SSH = f"""#!{sys.executable}
import os, subprocess, sys
if "-G" in sys.argv:
    print("hostname gpu1"), print(os.environ.get("RELEASE", "OpenSSH_10.0p2"), file=sys.stderr)
else:
    print("debug1: Server accepts key: id", os.environ["KEY"], "SHA256:abc", file=sys.stderr)
    subprocess.run([os.environ["SSH_ASKPASS"], os.environ["QUESTION"]], check=True)
"""


@pytest.mark.parametrize(
    ("key", "question", "repeats"),
    [
        ("ED25519", "me@code-server's password: ", True),
        ("ED25519-SK", "Enter passphrase for key 'id': ", False),
        ("ED25519", "Verification code: ", False),
        ("ED25519", "One-time password (OATH) for `me': ", False),
    ],
)
def test_a_login_that_took_a_touch_or_a_code_is_not_repeated(tmp_path, monkeypatch, key, question, repeats):
    (ssh := tmp_path / "ssh").write_text(FAKE_SSH)
    ssh.chmod(0o755)
    variables = {"KEY": key, "QUESTION": question, "SSH_ASKPASS": "/bin/echo", "SSH_ASKPASS_REQUIRE": "force"}
    monkeypatch.setattr(os, "environ", os.environ | variables)
    with Client("gpu1", ssh=str(ssh)) as client:
        trio.run((first := Login(client.start("end"))).listen)
        assert FurtherLogins(client, Gate(1, b"", ""), first, None).is_possible == repeats


@pytest.mark.parametrize(("release", "times"), [("OpenSSH_8.5p1", 1), ("OpenSSH_8.4p1 Debian-5", 2)])
def test_a_passphrase_serves_every_host_unless_a_server_could_ask_for_it(tmp_path, monkeypatch, release, times):
    (ssh := tmp_path / "ssh").write_text(FAKE_SSH)
    (askpass := tmp_path / "askpass").write_text('#!/bin/sh\necho "$1" >>"$0.log"; echo secret\n')
    ssh.chmod(0o755), askpass.chmod(0o755)
    monkeypatch.setenv("RELEASE", release)
    passphrase = f"Enter passphrase for key '{tmp_path.name}':"
    for question in (passphrase, passphrase, "Password:", "Password:"):
        variables = {"KEY": "RSA", "QUESTION": question, "SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force"}
        monkeypatch.setattr(os, "environ", os.environ | variables)
        with Client("gpu1", ssh=str(ssh)) as client:
            assert client.start("end").popen.wait() == 0
    assert (tmp_path / "askpass.log").read_text().splitlines() == [*[passphrase] * times, "Password:", "Password:"]


@pytest.mark.parametrize(("kind", "words"), [(Kind.DATA, "too long a frame"), (Kind.NOTE, "reads no answer")])
def test_a_far_end_cannot_fill_our_memory(monkeypatch, kind, words):
    monkeypatch.setattr("p2psync._net.ssh.mux._MAX_UNSENT", 2)
    unread, _ = trio.testing.lockstep_stream_one_way_pair()
    theirs, ours = trio.testing.memory_stream_one_way_pair()
    streams = []
    mux = Mux(trio.StapledStream(unread, ours), is_near=True, on_stream=lambda sock, _: streams.append(sock))

    async def answer(frame):
        mux.send(frame)

    trio.run(theirs.send_all, Frame(Kind.OPEN, 1).encode() + Frame(kind, 1, bytes(1 << 20)).encode() * 8)
    theirs.close()
    with pytest.raises(ProtocolError, match=words):
        trio.run(mux.run, answer)
    streams.pop().close()
