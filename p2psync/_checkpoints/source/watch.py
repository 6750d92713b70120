"""Finding the newest complete checkpoint in a folder that training keeps writing to."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.source.folder import Folder, open_folder, walk
from p2psync._checkpoints.source.read import Checkpoint, read_folder
from p2psync._text import printable

# Where several processes save, the file that marks the end may come a little before the last of the others.
SETTLE_S = 1.0
# A checkpoint that looks unlike the last may be missing a part that is still to come, or may be meant so.
SUSPECT_S = 60.0
# Lightning keeps its checkpoints in lightning_logs/version_0/checkpoints.
_MAX_DEPTH = 4
# What Trainer, Accelerate and torch.distributed.checkpoint write last into a folder named checkpoint-N.
_LAST_FILES = ("trainer_state.json", "random_states_0.pkl", ".metadata")
_NUMBER = re.compile(r"\d+")

Listing = dict[str, tuple[int, int, int]]
"""Each file's inode, size and time."""


@dataclass(frozen=True)
class Candidate:
    """A checkpoint whose writer says that it has finished."""

    path: Path
    name: str
    finished: int
    """The time of the file that says so. Deleting the others, as rotation does, leaves it as it is."""
    only: tuple[str, ...] | None = None

    @property
    def step(self) -> int | None:
        found = re.search(r"step[=_-]?(\d+)", self.name) or re.search(r"(\d+)\D*$", self.name)
        return int(found[1]) if found and len(found[1]) < 19 else None


class Watcher:
    """The time is given to it. It reads the clock only to tell the age of files that were there before it."""

    def __init__(self, root: Path, exclude: Sequence[str], share: float) -> None:
        self._root, self._exclude, self._share = root, exclude, share
        self._polls = 0
        self._appeared: dict[Candidate, int] = {}
        self._listed: dict[Candidate, tuple[Listing, float]] = {}  # and since when it has been so
        self._refused: dict[Candidate, Listing] = {}
        self._offered: tuple[Candidate, Listing] | None = None
        self._outdated: set[Candidate] = set()
        self.problem: str | None = None
        """What was wrong with the last checkpoint that was passed over."""

    def poll(self, now: float) -> tuple[Candidate, Checkpoint] | None:
        """A checkpoint that is newer than the last one returned, if there is one."""
        ranked = self._ranked()
        for candidate in ranked:
            is_offered = self._offered is not None and self._offered[0] == candidate
            if candidate in self._outdated:
                break
            listing = self._list(candidate)
            if candidate not in self._listed or self._listed[candidate][0] != listing:
                self._listed[candidate] = listing, now
            if is_offered and self._offered and listing.items() <= self._offered[1].items():
                break
            if is_offered and self._offered and _rewritten(self._offered[1], listing) and candidate.name:
                break  # it is being saved again, and its mark is still that of the last time
            suspect = self._is_suspect(candidate, listing)
            if self._appeared[candidate] == 1 and not is_offered and _is_newer_than_its_mark(candidate, listing):
                suspect = True
                self.problem = (
                    f"{printable(candidate.name)} has weights that are newer than the file that marks its end. "
                    f"It is offered once it has been saved again, or has stood still for {SUSPECT_S:g} s."
                )
            settled = now - self._listed[candidate][1] >= (SUSPECT_S if suspect else SETTLE_S)
            at_once = candidate == ranked[0] and not (is_offered or suspect) and _has_one_writer(candidate, listing)
            # Only the newest is safe from rotation, which deletes a folder file by file.
            if not (settled or at_once):
                if self._offered is None:  # an older one would settle no sooner
                    break
            elif self._refused.get(candidate) != listing and (checkpoint := self._read(candidate, listing, ranked)):
                self._offered = candidate, listing
                self._outdated = set(ranked[ranked.index(candidate) + 1 :])
                return candidate, checkpoint
            if is_offered:
                break
        return None

    def _is_suspect(self, candidate: Candidate, listing: Listing) -> bool:
        """Whether it lacks an index that the last one had, or is that one with only some of its weights saved anew."""
        if self._offered is None:
            return False
        last, theirs = self._offered
        weights = set(filter(names.is_torch_weights, theirs)) if not (candidate.name or last.name) else set()
        partly_new = bool(weights) and _rewritten(theirs, listing) not in (set(), weights)
        return partly_new or any(names.is_hidden_index(path) and path not in listing for path in theirs)

    def _read(self, candidate: Candidate, listing: Listing, ranked: list[Candidate]) -> Checkpoint | None:
        try:
            folder = open_folder(candidate.path, self._exclude, candidate.only)
            if not _is_as_listed(folder, listing) or self._list(candidate) != listing:
                return None
            if (ranking := self._ranked()) and ranking[0] != ranked[0]:  # so this one may be going
                return None
            checkpoint = read_folder(folder, self._share)
        except (CheckpointError, OSError) as error:
            self._refused[candidate], self.problem = listing, str(error)
            return None
        # As a folder, a single file can be fetched under its own name too.
        return dataclasses.replace(checkpoint, layout=dataclasses.replace(checkpoint.layout, folder=True))

    def _ranked(self) -> list[Candidate]:
        """Newest first: by when they appeared, and among those that were there together by their numbers."""
        self._polls += 1
        found = list(_candidates(self._root, self._exclude)) or list(_itself(self._root))
        self._appeared = {candidate: self._appeared.get(candidate, self._polls) for candidate in found}
        self._listed = {candidate: value for candidate, value in self._listed.items() if candidate in self._appeared}
        self._refused = {candidate: value for candidate, value in self._refused.items() if candidate in self._appeared}

        def series(candidate: Candidate) -> tuple[Path, str]:
            return candidate.path.parent, _NUMBER.sub("", candidate.name)

        latest = {series(candidate): candidate.finished for candidate in sorted(found, key=lambda one: one.finished)}
        return sorted(found, key=lambda c: (self._appeared[c], latest[series(c)], c.step or 0, c.finished))[::-1]

    def _list(self, candidate: Candidate) -> Listing:
        listing = {}
        with contextlib.suppress(OSError):
            paths = [""] if candidate.path.is_file() else walk(candidate.path, self._exclude, candidate.only)
            for path in paths:
                if not (path.endswith("/") or names.is_hidden(path) or (path and names.matches(path, self._exclude))):
                    with contextlib.suppress(OSError):
                        found = os.stat(candidate.path / path)
                        listing[path] = found.st_ino, found.st_size, found.st_mtime_ns
        return listing


def _rewritten(before: Listing, now: Listing) -> set[str]:
    return {path for path in before if names.is_torch_weights(path) and now.get(path) != before[path]}


def _is_newer_than_its_mark(candidate: Candidate, listing: Listing) -> bool:
    """Whether it may be half-way through being saved again. A copy can look the same, so this passes with time."""
    last = max((stamp[2] for path, stamp in listing.items() if names.is_torch_weights(path)), default=0) / 1e9
    return bool(candidate.name) and last > candidate.finished / 1e9 + SETTLE_S and last > time.time() - SUSPECT_S


def _is_as_listed(folder: Folder, listing: Listing) -> bool:
    return all(
        listing.get("" if folder.is_file else path) == (file.inode[1], file.size, file.modified)
        for path, file in folder.files.items()
    )


def _has_one_writer(candidate: Candidate, listing: Listing) -> bool:
    """Then it is whole once its last file is. A single torch file shows by its end that it is whole."""
    return "rng_state.pth" in listing or ("" in listing and names.format_of(candidate.path) is not None)


def _candidates(folder: Path, exclude: Sequence[str], prefix: str = "") -> Iterator[Candidate]:
    try:
        entries = sorted(os.listdir(folder))
    except OSError:
        return
    if deepspeed := _deepspeed(folder, entries):
        yield deepspeed
        return
    for name in entries:
        path = folder / name
        if name.startswith((".", "tmp")) or names.matches(prefix + name, exclude):
            continue
        if not os.path.isdir(path):
            if _is_whole_run(name, at_top=not prefix):
                yield from _marked(path, name, [path])
        elif re.fullmatch(r"checkpoint[-_]\d+", name):
            last = [path / file for file in _LAST_FILES]
            yield from _marked(path, name, last if any(path.glob("*_fsdp*")) else [*last, *_parts_of_step(path)])
        elif found := list(_marked(path, name, [path / ".metadata", *_parts_of_step(path)])):
            yield from found
        elif prefix.count("/") + 1 < _MAX_DEPTH and not path.is_symlink():
            yield from _candidates(path, exclude, f"{prefix}{name}/")


def _is_whole_run(name: str, *, at_top: bool) -> bool:
    numbered = at_top and re.search(r"\d\.pth?$", name) and not names.is_training_state(name) and "-of-" not in name
    return name.endswith(".ckpt") or bool(numbered)


def _parts_of_step(folder: Path) -> Iterator[Path]:
    """A step may keep its model and its optimizer in a folder each."""
    with contextlib.suppress(OSError):
        if _NUMBER.search(folder.name):
            yield from (part / ".metadata" for part in folder.iterdir() if not _NUMBER.search(part.name))


def _marked(path: Path, name: str, marks: Sequence[Path], only: tuple[str, ...] | None = None) -> Iterator[Candidate]:
    for mark in marks:
        with contextlib.suppress(OSError):
            yield Candidate(path, name, mark.stat().st_mtime_ns, only)
            return


def _deepspeed(folder: Path, entries: list[str]) -> Candidate | None:
    """It writes the name of a step's folder to `latest` once it has saved that step."""
    with contextlib.suppress(OSError, ValueError):
        if "latest" in entries and "trainer_state.json" not in entries:
            with (folder / "latest").open() as file:
                tag = file.read(names.MAX_NAME_BYTES).strip()
            if tag in entries and any((folder / tag).glob("*_states.pt")):
                only = tuple(name for name in entries if name in (tag, "latest", "zero_to_fp32.py"))
                name = tag if _NUMBER.search(tag) else folder.name
                return next(_marked(folder, name, [folder / "latest"], only), None)
    return None


def _itself(root: Path) -> Iterator[Candidate]:
    """A file or a plain folder that is saved over and over, and has no checkpoints in it that are still to finish."""
    with contextlib.suppress(OSError):
        if root.is_file():
            yield from _marked(root, "", [root])
        elif not any(entry.is_dir() and _NUMBER.search(entry.name) for entry in root.iterdir()):
            yield from _marked(root, "", sorted(path for path in root.iterdir() if names.is_torch_weights(path.name)))
