"""Public fine-tunes, from `p2psync serve` to a `p2psync fetch` that has their base, with the default options."""

from __future__ import annotations

import contextlib
import filecmp
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from bench.lab import new_lab
from bench.results import MB, Result, Settings, medians
from netlab import Link

LINK = Link(up_mbit=1000, down_mbit=1000, delay_ms=10)
WEIGHTS = "model.safetensors"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilbert-base-uncased"
NER = "dslim/bert-base-NER", "google-bert/bert-base-cased"
# As a share of the fine-tune's size: the entropy of its integer differences, given the base's exponent.
ENTROPIES = {
    "SmolLM2, bf16": (SMOL, False, 0.46),
    "sst-2, cast to bf16": (SST2, True, 0.31),
    "NER, cast to bf16": (NER, True, 0.37),
    "sst-2, float32": (SST2, False, 0.54),
    "NER, float32": (NER, False, 0.63),
}
ALLOWANCE = 0.04


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, WEIGHTS))


@contextlib.contextmanager
def _served(source: Path, options: Sequence[str]) -> Iterator[Callable[[], Any]]:
    """Gives a function that fetches it over the link, and returns what `--json` prints."""
    command = sys.executable, "-m", "p2psync"
    spawning = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, "env": os.environ}

    def fetch() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, WEIGHTS)
            printed = far.spawn(*command, "fetch", ticket, "-o", str(output), "--json", **spawning).communicate()[0]
            if not filecmp.cmp(source, output, shallow=False):
                raise AssertionError("the copy differs")
        return json.loads(printed)

    with new_lab() as lab:
        near, far = lab.host("near"), lab.host("far", link=LINK)
        with near.spawn(*command, "serve", str(source), *options, **spawning) as donor:
            try:
                ticket = donor.stdout.readline().strip()
                yield fetch
            finally:
                donor.kill()


def bytes_on_the_wire(_: Settings) -> Iterator[Result]:
    """The base stays as it was published, so a fine-tune that is cast has another dtype."""
    for what, ((tuned, base), is_cast, entropy) in ENTROPIES.items():
        _download(base)
        with tempfile.TemporaryDirectory() as folder:
            source = _download(tuned)
            if is_cast:
                weights = {
                    name: it.bfloat16() if it.is_floating_point() else it for name, it in load_file(source).items()
                }
                save_file(weights, source := Path(folder, WEIGHTS))
            with _served(source, ["--base", base]) as fetch:
                percent = 100 * fetch()["wire_bytes"] / source.stat().st_size
        yield Result(what, percent, "the entropy", 100 * entropy, "%", at_most=round(1 + ALLOWANCE / entropy, 3))


def speed(settings: Settings) -> Iterator[Result]:
    """Computing the differences must not leave the link idle."""
    source, _ = map(_download, SMOL)
    with _served(source, ["--base", SMOL[1]]) as given, _served(source, []) as alone:
        sizes = {}

        def seconds(fetch: Callable[[], Any]) -> float:
            sizes[fetch] = (report := fetch())["wire_bytes"]
            return float(report["seconds"])

        ours, theirs = medians(settings.runs, lambda: seconds(given), lambda: seconds(alone))
    rates = 8 * sizes[given] / ours / MB, 8 * sizes[alone] / theirs / MB
    yield Result("the link, given the base", rates[0], "without", rates[1], "Mbit/s", at_least=0.85)
    yield Result("the fetch, given the base", ours, "without", theirs, "s", at_most=0.8)
