"""`python -m tests.fuzz [libFuzzer's flags]`: all parsers at once, guided by coverage, under a memory cap.

An input's first byte picks the parser. FUZZ_ONLY names some, and a file as an argument replays it.
"""

import contextlib
import json
import os
import random
import resource
import sys
import tempfile
from pathlib import Path

import atheris
import msgpack
import psutil
import torch  # noqa: F401  # first, so that the cap comes on top of it

with atheris.instrument_imports(include=["p2psync"]):
    import tests.fuzz.averaging_targets
    import tests.fuzz.checkpoint_targets
    import tests.fuzz.collectives_targets
    import tests.fuzz.fetch_targets
    import tests.fuzz.hivemind_targets  # noqa: F401
    from tests.fuzz.targets import TARGETS

# Beyond what the process holds at the start. An input has at most 8 KiB.
MEMORY_CAP = 512 << 20
NAMES = os.environ.get("FUZZ_ONLY", "").split() or list(TARGETS)
EDGES = [None, True, 0, 1, -1, 64, 2**31, 2**40, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e308, float("inf"), float("nan")]
EDGES += [
    "",
    "O",
    "\0",
    "../a",
    "/",
    "9" * 5000,
    "\ud800",
    "a" * 300,
    b"",
    bytes(32),
    [],
    {},
    [[]],
    [2**40] * 3,
    [0, -1],
]


def check(data):
    if data:
        name = NAMES[data[0] % len(NAMES)]
        try:
            with contextlib.suppress(*TARGETS[name].errors):
                TARGETS[name].parse(data[1:])
        except BaseException as error:
            error.add_note(f"In {name}, with {data[1:]!r}")
            raise


def places(value):
    """Every container, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate(data, most, seed):
    """Changing bytes seldom leaves valid msgpack or JSON, so most mutations change one of their values instead."""
    rng = random.Random(seed)
    if len(data) < 8 or rng.random() < 0.25:  # or the corpus would leave the small parsers to starve
        number = rng.randrange(len(NAMES))
        data = bytes([number]) + rng.choice(TARGETS[NAMES[number]].seeds)
    body = data[1:]
    with contextlib.suppress(Exception):
        is_json = body.startswith(b"{")
        value = json.loads(body) if is_json else msgpack.unpackb(body, unicode_errors="surrogatepass")
        if rng.random() < 0.8:
            (container, key), (other, other_key) = rng.choices(list(places(value)), k=2)
            if rng.random() < 0.15:
                del container[key]
            else:
                container[key] = rng.choice([rng.choice(EDGES), rng.randrange(-2, 10), other[other_key]])
            body = json.dumps(value).encode() if is_json else msgpack.packb(value, unicode_errors="surrogatepass")
            return (data[:1] + body)[:most]
    return data[:1] + atheris.Mutate(body, most - 1)


def main():
    with tempfile.TemporaryDirectory() as corpus:
        for number, name in enumerate(NAMES):
            for index, seed in enumerate(TARGETS[name].seeds):
                Path(corpus, f"{name}{index}").write_bytes(bytes([number]) + seed)
        replays = any(not argument.startswith("-") for argument in sys.argv[1:])
        flags = ["-seed=1", "-max_len=8192", "-timeout=20", f"-artifact_prefix={tempfile.gettempdir()}/p2psync-"]
        # The sanitizer reserves terabytes, so there libFuzzer's cap of 2 GB stands in. That counts a parent's peak too.
        if "libasan" not in os.environ.get("LD_PRELOAD", ""):
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_CAP,) * 2)
            flags.append("-rss_limit_mb=0")
        atheris.Setup(
            [sys.argv[0], *flags, *sys.argv[1:], *([] if replays else [corpus])], check, custom_mutator=mutate
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
