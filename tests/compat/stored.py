"""Has a release store one of everything: `python tests/compat/stored.py COMMIT`, with that release installed."""

import contextlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import p2psync

RELEASES = Path(__file__).parent / "releases"
MIB = 1 << 20
COMMAND = (sys.executable, "-m", "p2psync")
LOOPBACK = ("--listen", "127.0.0.1:0")


def weights(step=1):
    """Eight chunks that differ from each other, and take no room in an archive."""
    return {f"w{number}": torch.full((MIB // 4,), step + number / 8) for number in range(8)}


def save_checkpoint(folder, step=1):
    folder.mkdir(parents=True)
    save_file(weights(step), folder / "model.safetensors", {"format": "pt"})
    (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')


@contextlib.contextmanager
def _running(*arguments):
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def _break_off(progress):
    if progress.done_bytes >= 3 * MIB:
        raise InterruptedError


def _store_with_the_library():
    with p2psync.Node(listen="127.0.0.1:0", identity="node.json", upload_limit=4 * MIB, compression="off") as donor:
        Path("node.ticket").write_text(donor.ticket)
        donor.publish(weights())
        with p2psync.Node(listen=None, cache_dir="finished") as node:
            node.fetch(donor.ticket)
        with p2psync.Node(listen=None, cache_dir="unfinished") as node, contextlib.suppress(InterruptedError):
            node.fetch(donor.ticket, progress=_break_off)


def _store_with_the_commands():
    with _running("relay", "--identity", "relay.json", *LOOPBACK) as relay:
        Path("relay.ticket").write_text(relay.stdout.readline().strip())
    save_checkpoint(Path("run/checkpoint-5"), 5)
    with (
        _running("serve", "run/checkpoint-5", "--upload-limit", "1MB", "--compression", "off", *LOOPBACK) as serve,
        _running("fetch", serve.stdout.readline().strip(), "-o", "half") as fetch,
    ):
        assert any(re.search(r"[2-7]\.\d MB of 8.4 MB", line) for line in fetch.stderr)
    if "--watch" in subprocess.check_output([*COMMAND, "serve", "--help"], text=True):
        with (
            _running("serve", "run", "--watch", "--from-disk", *LOOPBACK) as serve,
            _running("fetch", serve.stdout.readline().strip(), "--follow", "--json", "-o", "backup") as fetch,
        ):
            assert fetch.stdout.readline()


def _with_exact_times(member):
    member.uname = member.gname = ""
    member.pax_headers = {"comment": str(os.lstat(member.name).st_mtime_ns)}
    return member


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
        for member in tar:
            os.utime(folder / member.name, ns=(int(member.pax_headers["comment"]),) * 2)


if __name__ == "__main__":
    archive = (RELEASES / f"{sys.argv[1]}.tar.xz").absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ["XDG_CACHE_HOME"] = os.path.abspath("xdg")
        _store_with_the_library()
        _store_with_the_commands()
        with tarfile.open(archive, "x:xz") as tar:
            for name in sorted(set(os.listdir()) - {"run"}):
                tar.add(name, filter=_with_exact_times)
