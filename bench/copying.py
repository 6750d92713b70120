"""`p2psync copy` beside rsync and scp, through a real OpenSSH server. Each is timed from its command to its exit."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import random
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import zstandard

from bench import weights
from bench.lab import bytes_received, new_lab
from bench.results import MB, Result, Settings, Unavailable
from netlab import GLOBAL_LOOKING_NET, Lab, Link, SshServer
from netlab.router import Nat

FAR = Link(200, 200, delay_ms=50)
LOSSY = Link(200, 200, delay_ms=50, loss=0.001)
FAST = Link(1000, 1000, delay_ms=20)
_ZSTD = ("-az", "--compress-choice=zstd")
# On the lossy link rsync would take twenty minutes. It is past its slow start after the first of these.
_SETTLED_S, _WATCHED_S = 8, 20


class Sites:
    """A home, and a rented container whose only open port is SSH. Both are refused BBR. Files go home."""

    def __init__(self, lab: Lab, link: Link, nat: Nat) -> None:
        self.folder, self._caches = lab.dir, lab.dir / "caches"
        self.copy = lab.dir / "copy"
        (programs := lab.dir / "bin").mkdir()
        (programs / "p2psync").write_text(f"#!{sys.executable}\nfrom p2psync._cli import main\nmain()\n")
        (programs / "p2psync").chmod(0o755)
        path = {"PATH": f"{programs}:/usr/bin:/bin:/usr/sbin", "PYTHONPATH": str(Path(__file__).parents[1])}
        self._environment = os.environ | path | {"XDG_CACHE_HOME": str(self._caches / "home")}
        self._home = lab.host("home", nat=[nat], link=link, congestion="lock cubic")
        rented = lab.host("rented", nat=[nat], ports={41022: 22}, congestion="lock cubic")
        server = SshServer(rented, port=41022, environment=path | {"XDG_CACHE_HOME": str(self._caches / "rented")})
        self._ssh, self._config = shlex.join(server.ssh), str(server.config)

    def p2psync(self, source: Path, *, again: bool = False) -> float:
        return self._time(["p2psync", "copy", "-e", self._ssh, f"rented:{source}"], source, again)

    def scp(self, source: Path) -> float:
        return self._time(["scp", "-F", self._config, f"rented:{source}"], source, False)

    def rsync(self, source: Path, *, again: bool = False) -> float:
        """The better of its two ways. The second is stopped once it has lost."""
        best = math.inf
        for flags in (_ZSTD, ("-a",)):
            best = min(best, self._time(self._rsync(source, flags), source, again, give_up=best))
        return best

    def rsync_projected(self, source: Path) -> float:
        """With zstd, from its steady rate. Headers and retransmissions count as if they were data."""
        self._clear()
        start = bytes_received(self._home)
        with self._running(self._rsync(source, _ZSTD)):
            time.sleep(_SETTLED_S)
            settled = bytes_received(self._home)
            time.sleep(_WATCHED_S)
            rate = (bytes_received(self._home) - settled) / _WATCHED_S
        size = sum(len(zstandard.compress(file.read_bytes())) for file in source.iterdir())
        return _SETTLED_S + max(0, size - (settled - start)) / rate

    def _rsync(self, source: Path, flags: Sequence[str]) -> list[str]:
        return ["rsync", *flags, "-e", self._ssh, f"rented:{source}{'/' * source.is_dir()}"]

    def _clear(self) -> None:
        """Nothing is known from an earlier run, not even a hash."""
        subprocess.run(["rm", "-rf", self.copy, self._caches], check=True)
        os.sync()

    @contextlib.contextmanager
    def _running(self, command: Sequence[str]) -> Iterator[subprocess.Popen[str]]:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = self._home.spawn(*command, str(self.copy), env=self._environment, **output)
        try:
            yield process
        finally:
            process.terminate()
            process.wait()

    def _time(self, command: Sequence[str], source: Path, again: bool, give_up: float = math.inf) -> float:
        if not again:
            self._clear()
        began = time.perf_counter()
        with self._running(command) as process:
            try:
                output = process.communicate(timeout=None if give_up == math.inf else give_up)[0]
            except subprocess.TimeoutExpired:
                return math.inf
        took = time.perf_counter() - began
        if process.returncode or subprocess.run(["diff", "-rq", source, self.copy], check=False).returncode:
            raise AssertionError(f"{command[0]} made no true copy:\n{output}")
        return took


@contextlib.contextmanager
def _sites(link: Link, nat: Nat = "symmetric") -> Iterator[Sites]:
    if missing := [tool for tool in ("ssh", "scp", "rsync") if not shutil.which(tool)]:
        raise Unavailable(f"this row needs {' and '.join(missing)}")
    with new_lab(GLOBAL_LOOKING_NET) as lab:
        yield Sites(lab, link, nat)


def _medians(settings: Settings, *measures: Callable[[], float]) -> list[float]:
    """Each command starts cold, so there is no warm-up."""
    rounds = [[measure() for measure in measures] for _ in range(settings.runs)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _mbit(source: Path, seconds: float) -> float:
    return sum(file.stat().st_size for file in source.iterdir()) * 8 / MB / seconds


def clean_link(settings: Settings) -> Iterator[Result]:
    model = weights.bf16_folder(settings.size)
    with _sites(FAR) as sites:
        ours, rsync = _medians(settings, lambda: sites.p2psync(model), lambda: sites.rsync(model))
    yield Result("copy, SSH alone", _mbit(model, ours), "rsync", _mbit(model, rsync), "Mbit/s", at_least=1.5)


def lossy_link(settings: Settings) -> Iterator[Result]:
    model = weights.bf16_folder(settings.size)
    with _sites(LOSSY) as sites:
        ours, rsync = _medians(settings, lambda: sites.p2psync(model), lambda: sites.rsync_projected(model))
    yield Result("copy, SSH alone", _mbit(model, ours), "rsync, projected", _mbit(model, rsync), "Mbit/s", at_least=20)
    yield Result("copy, SSH alone", _mbit(model, ours), "the target", 220, "Mbit/s", at_least=1)


def fast_link(settings: Settings) -> Iterator[Result]:
    model = weights.bf16_folder(settings.size)
    with _sites(FAST, "cone") as sites:
        punched, rsync = _medians(settings, lambda: sites.p2psync(model), lambda: sites.rsync(model))
    with _sites(FAST) as sites:
        (alone,) = _medians(settings, lambda: sites.p2psync(model))
    yield Result("copy, punched", _mbit(model, punched), "rsync", _mbit(model, rsync), "Mbit/s", at_least=2)
    yield Result("copy, SSH alone", _mbit(model, alone), "rsync", _mbit(model, rsync), "Mbit/s")


def short_copies(settings: Settings) -> Iterator[Result]:
    (file,) = weights.bf16_folder(130 * MB).iterdir()
    with _sites(FAR) as sites:
        (tiny := sites.folder / "tiny").write_bytes(random.Random(0).randbytes(1000))
        measures = (sites.p2psync, file), (sites.scp, file), (sites.p2psync, tiny), (sites.rsync, tiny)
        ours, scp, ours_tiny, rsync = _medians(settings, *(functools.partial(*measure) for measure in measures))
    size = file.stat().st_size * 8 / MB
    yield Result("copy of 130 MB", size / ours, "scp", size / scp, "Mbit/s", at_least=1.4)
    yield Result("copy of 1 kB", ours_tiny, "rsync and a second", rsync + 1, "s", at_most=1)


def small_files(settings: Settings) -> Iterator[Result]:
    with _sites(FAR) as sites:
        _write_small_files(files := sites.folder / "files")
        rsync, ours, ours_again, rsync_again = _medians(
            settings,
            lambda: sites.rsync(files),
            lambda: sites.p2psync(files),
            lambda: sites.p2psync(files, again=True),
            lambda: sites.rsync(files, again=True),
        )
    yield Result("rsync, 20,000 files", rsync, "copy", ours, "s", at_least=1)
    yield Result("rsync, unchanged", rsync_again, "copy", ours_again, "s", at_least=1)


def _write_small_files(folder: Path) -> None:
    """20,000 in 200 folders, of 1 to 8 kB each. Half are text, and half are as random as images."""
    chance, words = random.Random(0), " ".join(topics.values()).split()
    for number in range(20_000):
        (inner := folder / f"{number // 100:03}").mkdir(parents=True, exist_ok=True)
        size = chance.randrange(1000, 8000)
        if number % 2:
            (inner / f"{number}.jpg").write_bytes(chance.randbytes(size))
        else:
            (inner / f"{number}.txt").write_text(" ".join(chance.choices(words, k=size // 7)))
