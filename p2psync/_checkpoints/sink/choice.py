"""What a fetch will write, decided from the layout alone. A copy that would be of no use is refused here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.formats import safetensors_file
from p2psync._checkpoints.layout import OTHERS, RAW, Entry, Kind, Layout, invalid
from p2psync._checkpoints.names import Format
from p2psync._text import printable

DEFAULT = "default"
_FORMATS = {Format.SAFETENSORS: Kind.SAFETENSORS, Format.TORCH: Kind.TORCH, None: Kind.DATA}


class Wanted(NamedTuple):
    """One file to write."""

    kind: Kind
    """`DATA` for any file that is written as its bytes."""
    pick: Callable[[Any], Any]
    """Takes its contents from the skeleton of its state."""
    header: bytes | None = None


@dataclass
class Choice:
    is_folder: bool
    states: dict[str, dict[str, Wanted]] = field(default_factory=dict)
    """For each state to fetch, its files by their paths in the output. A single file has the empty path."""
    skipped: list[str] = field(default_factory=list)
    size: int = 0
    """About how much disk it takes, if that is known."""
    needed: set[str] = field(default_factory=set)
    untrusted: set[str] = field(default_factory=set)
    """Those of `skipped` that `--trust` would write."""
    omitted: list[str] = field(default_factory=list)
    """The weights and training state that `--include` leaves out."""
    modes: dict[str, int] = field(default_factory=dict)
    """The most that each file and folder of the output may allow, by its path."""

    @property
    def paths(self) -> list[str]:
        return [path for files in self.states.values() for path in files]


@dataclass(frozen=True)
class Wish:
    """What the user asked for."""

    output: PurePath
    trust: bool = False
    include: Sequence[str] = ()
    select: Callable[[Any], Any] = lambda skeleton: skeleton
    """Applies `include` to a skeleton."""


def choose(layout: Layout | None, wish: Wish, name: str = DEFAULT) -> Choice:
    """With no layout, the peer is a program that publishes a state under `name`."""
    wanted = names.format_of(wish.output)
    if layout is None:
        if wanted is None:
            raise CheckpointError("the peer serves one state, not a folder. Give an output that ends in .pt.")
        return Choice(False, {name: {"": Wanted(_FORMATS[wanted], functools.partial(_whole_state, wish))}})
    if wanted is None and layout.folder:
        return _folder(layout, layout.files, wish)
    return _single_file(layout, layout.files, wish, wanted)


def _folder(layout: Layout, files: dict[str, Entry], wish: Wish) -> Choice:
    for pattern in wish.include:
        if not any(names.matches(path, [pattern]) for path in files):
            raise CheckpointError(
                f"--include '{printable(pattern)}' matches none of the peer's files: {names.listed(files)}. "
                "To pick tensors, give an output that ends in .safetensors or .pt."
            )
    included = [path for path in files if not wish.include or names.matches(path, wish.include)]
    untrusted = {path for path in included if not wish.trust and _needs_trust(path, files[path])}
    _refuse_without_trust([path for path in untrusted if files[path].needed or len(untrusted) == len(included)])
    choice = Choice(True, {name: {} for name in (RAW, OTHERS, DEFAULT)})
    choice.needed = {path for path in included if files[path].needed}
    choice.untrusted = untrusted
    choice.omitted = sorted({path for path, entry in files.items() if entry.needed} - set(included))
    choice.modes = layout.modes | {path: files[path].mode for path in included}
    for path in included:
        if path not in untrusted:
            state, wanted = _source(layout, path, files[path], wish.trust)
            choice.states[state][path] = wanted
            choice.size += files[path].size
    choice.states = {name: wanted for name, wanted in choice.states.items() if wanted}
    choice.skipped = sorted(untrusted | set(layout.skipped))
    return choice


def _needs_trust(path: str, entry: Entry) -> bool:
    """The receiver decides, whatever the donor says. The contents of data are looked at once they are here."""
    return _may_be_pickle_or_code(path, entry) or names.is_code(path) or names.is_hidden(path)


def _may_be_pickle_or_code(path: str, entry: Entry) -> bool:
    """A peer chooses enough of a safetensors file to make it a pickle as well, so its name must not invite that."""
    if entry.kind is Kind.SAFETENSORS:
        return names.format_of(path) is not Format.SAFETENSORS
    return entry.kind.needs_trust or (entry.kind is Kind.DATA and names.is_pickle(path))


def _refuse_without_trust(paths: list[str]) -> None:
    if paths:
        raise CheckpointError(
            f"the checkpoint needs files that are pickles or code, which can run when they are loaded: "
            f"{names.listed(paths)}. If you trust the peer, fetch with --trust."
        )


def _source(layout: Layout, path: str, entry: Entry, trust: bool) -> tuple[str, Wanted]:
    """The state that a file comes in."""
    if entry.kind.needs_trust or (trust and entry.kind is Kind.TORCH):
        return RAW, Wanted(Kind.DATA, lambda raw: _item(path, _item("files", raw)))
    header = layout.headers.get(path)
    if path in layout.shards:
        return DEFAULT, Wanted(entry.kind, functools.partial(_shard, path, layout.shards[path]), header)
    # A folder with no main weights still gives `node.fetch(ticket)` something: its files by path.
    state = OTHERS if layout.shards else DEFAULT
    return state, Wanted(entry.kind, functools.partial(_item, path), header)


def _single_file(layout: Layout, files: dict[str, Entry], wish: Wish, wanted: Format | None) -> Choice:
    skipped = layout.skipped
    only = next(iter(files)) if len(files) == 1 else layout.origin and layout.origin.only_file
    if only and only in files and not wish.include:
        path, entry = only, files[only]
        same_kind = wanted is names.format_of(path) and (wanted or wish.output.suffix == PurePath(path).suffix)
        if same_kind:
            _refuse_without_trust([path] if _may_be_pickle_or_code(path, entry) and not wish.trust else [])
            state, source = _source(layout, path, entry, wish.trust)
            skipped = sorted({*skipped, *files} - {path})
            return Choice(False, {state: {"": source}}, skipped, entry.size, modes=_mode_of_one(layout, [path]))
        if wanted is None or not layout.shards:
            ending = f"ends in {printable(suffix)}" if (suffix := PurePath(path).suffix) else "has no suffix"
            what = "one state, not a folder" if layout.shards else f"one file, {printable(path)}"
            raise CheckpointError(f"the peer serves {what}. Give an output that {ending}.")
    if not layout.shards or wanted is None:
        remedy = "Give a folder as the output" if layout.folder else "Fetch it whole, without --include"
        raise CheckpointError(f"the peer serves no single set of weights that could be written so. {remedy}.")
    header = (
        layout.headers.get(next(iter(layout.shards)))
        if wanted is Format.SAFETENSORS and len(layout.shards) == 1
        else None
    )
    if not wish.include:
        _check_lossless(layout, files, wanted, header)
        skipped = sorted(
            {*skipped, *(path for path in files if path not in layout.shards and not names.is_index(path))}
        )
    source = Wanted(_FORMATS[wanted], functools.partial(_whole_state, wish), None if wish.include else header)
    return Choice(False, {DEFAULT: {"": source}}, skipped, modes=_mode_of_one(layout, layout.shards))


def _mode_of_one(layout: Layout, paths: Iterable[str]) -> dict[str, int]:
    """A file that is made from these is as private as any of them, and as the folders that they lie in."""
    mode = 0o777
    for path in paths:
        mode &= layout.files[path].mode
        for parent in PurePath(path).parents:
            entered = layout.modes.get(parent.as_posix() if parent.parts else "", 0o777)
            mode &= 0o700 | (0o070 if entered & 0o010 else 0) | (0o007 if entered & 0o001 else 0)
    return {"": mode}


def _check_lossless(layout: Layout, files: dict[str, Entry], wanted: Format, header: bytes | None) -> None:
    lost = {
        path
        for path, entry in files.items()
        if entry.needed or (names.is_description(path) and not names.is_index(path))
    }
    if lost := lost - layout.shards.keys():
        raise CheckpointError(
            f"the peer serves a folder, and one file would lose {names.listed(lost)}. Give a folder as the output."
        )
    if wanted is Format.SAFETENSORS and not layout.fits_safetensors:
        raise not_flat("it holds other values")
    if header is None:
        keys = {key for header in layout.headers.values() for key in safetensors_file.metadata(header)}
        if keys := keys - {"format"}:  # that one only says which framework saved the file
            remedy = "a folder as the output" if layout.folder else "an output that ends in .safetensors"
            raise CheckpointError(f"converting would lose the metadata {names.listed(keys)}. Give {remedy}.")


def not_flat(obstacle: str) -> CheckpointError:
    return CheckpointError(
        f"a safetensors file holds only named, dense tensors, and this state does not fit: {obstacle}. "
        "Give an output that ends in .pt, or pick a part with --include, such as --include model."
    )


def _whole_state(wish: Wish, skeleton: Any) -> Any:
    """For safetensors, a part that was picked loses the keys above it, so that a model can load it."""
    state = wish.select(skeleton)
    if wish.include and names.format_of(wish.output) is Format.SAFETENSORS:
        while isinstance(state, dict) and len(state) == 1 and isinstance(inner := next(iter(state.values())), dict):
            state = inner
    return state


def _item(path: str, skeleton: Any) -> Any:
    if not isinstance(skeleton, dict) or path not in skeleton:
        raise invalid(f"it lacks {printable(path)}")
    return skeleton[path]


def _shard(path: str, keys: list[str] | None, weights: Any) -> Any:
    if keys is None:
        return weights
    if not (isinstance(weights, dict) and weights.keys() >= set(keys)):
        raise invalid(f"it lacks tensors of {printable(path)}")
    return {key: weights[key] for key in keys}
