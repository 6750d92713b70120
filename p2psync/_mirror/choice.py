"""What a receiver will write, decided from the layout alone. A copy that would be of no use is refused here."""

from __future__ import annotations

import functools
import posixpath
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from p2psync._checkpoints import CheckpointError, names
from p2psync._checkpoints.contents import Contents, Kind, invalid
from p2psync._checkpoints.formats.targets import Wanted
from p2psync._checkpoints.names import Format
from p2psync._mirror.files import included, resolved
from p2psync._mirror.layout import VALUES, WEIGHTS, Layout
from p2psync._mirror.listing import FILE, FOLDER, LINK, Entry, Listing, parent, parents
from p2psync._text import printable

_FORMATS = {Format.SAFETENSORS: Kind.SAFETENSORS, Format.TORCH: Kind.TORCH}


@dataclass
class Choice:
    listing: Listing
    """What the output will hold. A single file is listed under its name, without its folder."""
    verbatim: dict[str, str] = field(default_factory=dict)
    """The files that are written as their bytes, each with its path at the sender."""
    made: dict[str, Wanted] = field(default_factory=dict)
    """The files that are made from the values in a `state`. Their sizes are only guesses, or zero."""
    state: str = ""
    is_faithful: bool = True
    """Modes and times are the sender's. If not, a mode is the most that may be allowed."""
    skipped: list[str] = field(default_factory=list)
    untrusted: set[str] = field(default_factory=set)
    """Those of `skipped` that `--trust` would write."""
    omitted: list[str] = field(default_factory=list)
    """The weights and training state that `--include` leaves out."""

    @property
    def is_folder(self) -> bool:
        return "" in self.listing


@dataclass(frozen=True)
class Wish:
    """What the user asked for."""

    output: PurePath
    trust: bool = False
    include: Sequence[str] = ()
    select: Callable[[Any], Any] = lambda skeleton: skeleton
    """Applies `include` to a skeleton."""


def as_it_is(layout: Layout) -> Choice:
    return _faithfully(layout, layout.listing)


def _faithfully(layout: Layout, listing: Listing) -> Choice:
    """A file that the sender has reached through a link is a link again, if the file behind that comes too."""

    def is_link(path: str, entry: Entry) -> bool:
        behind = listing.get(resolved(path, entry.target))
        return entry.kind is FILE and behind is not None and behind.kind is FILE

    links = {
        path: Entry(LINK, 0o777, 0, it.modified, it.target)
        for path, it in listing.items()
        if it.target and is_link(path, it)
    }
    listing = listing | links
    verbatim = {path: path for path, entry in listing.items() if entry.kind is FILE}
    return Choice(listing, verbatim, skipped=list(layout.skipped))


def one_file(layout: Layout, path: str, name: str) -> Choice:
    """That file of the sender's, as it is, under this name."""
    return Choice({name: layout.listing[path]._replace(mode=_mode_of_one(layout, [path]))}, {name: path})


def of_a_program(wish: Wish) -> Choice:
    """The peer is no `serve`, and publishes a state."""
    if (wanted := names.format_of(wish.output)) is None:
        raise CheckpointError("the peer serves one state, not a folder. Give an output that ends in .pt.")
    made = Wanted(_FORMATS[wanted], functools.partial(_whole_state, wish))
    return Choice({wish.output.name: Entry(FILE, 0o666)}, made={wish.output.name: made}, is_faithful=False)


def choose(layout: Layout, wish: Wish) -> Choice:
    wanted, contents = names.format_of(wish.output), layout.contents or Contents({})
    if wanted is None and layout.is_folder:
        return _folder(layout, contents, wish)
    return _single_file(layout, contents, wish, wanted)


def _folder(layout: Layout, contents: Contents, wish: Wish) -> Choice:
    for pattern in wish.include:
        if not any(names.matches(path, [pattern]) for path in layout.listing):
            raise CheckpointError(
                f"--include '{printable(pattern)}' matches none of the peer's files: {names.listed(_files(layout))}. "
                "To pick tensors, give an output that ends in .safetensors or .pt."
            )
    listing = included(included(layout.listing, layout.include), wish.include)
    choice = _faithfully(layout, listing) if wish.trust else _guardedly(layout, contents, listing)
    choice.omitted = sorted(contents.needed - listing.keys())
    return choice


def _guardedly(layout: Layout, contents: Contents, listing: Listing) -> Choice:
    """The receiver decides, whatever the donor says. The contents of data are looked at once they are here."""
    links = _links_to_weights(listing, contents)
    listing, as_folders = listing | links, {path: Entry(FOLDER, 0) for path in links}
    entries = (listing | as_folders).items()
    untrusted = {path for path, entry in entries if path and _needs_trust(path, entry, contents.kind_of(path))}
    files = [path for path, entry in listing.items() if entry.kind is FILE]
    _refuse_without_trust(untrusted & set(files) if untrusted.issuperset(files) else untrusted & contents.needed)
    listing = {path: entry for path, entry in listing.items() if path not in untrusted}
    choice = Choice(listing, state=VALUES, is_faithful=False, untrusted=untrusted)
    for path in files:
        if path not in untrusted:
            _take(choice, contents, path, path)
    choice.skipped = sorted(untrusted | set(layout.skipped))
    return choice


def _links_to_weights(listing: Listing, contents: Contents) -> Listing:
    """Those to another folder of the copy, such as a pipeline's second encoder. Their new text leads nowhere else."""
    homes, links = parents(contents.needed & listing.keys()), {}
    for path, entry in listing.items():
        if entry.kind is LINK and (home := resolved(path, entry.target)) in homes and home not in parents([path]):
            links[path] = entry._replace(target=posixpath.relpath(f"/{home}", f"/{parent(path)}"))
    return links


def _take(choice: Choice, contents: Contents, source: str, path: str) -> None:
    if contents.kind_of(source) is Kind.TORCH:
        choice.made[path] = Wanted(Kind.TORCH, lambda values: _item(source, _item("files", values)))
    else:
        choice.verbatim[path] = source


def _needs_trust(path: str, entry: Entry, kind: Kind) -> bool:
    is_odd = not path.isprintable() or "\\" in path  # it could mislead in a terminal, or on a Windows drive
    if entry.kind is FOLDER:
        return is_odd or names.is_hidden(f"{path}/")
    return is_odd or entry.kind is LINK or names.is_hidden(path) or names.is_code(path) or _may_run(path, kind)


def _may_run(path: str, kind: Kind) -> bool:
    """A peer chooses enough of a safetensors file to make it a pickle as well, so its name must not invite that."""
    if kind is Kind.SAFETENSORS:
        return names.format_of(path) is not Format.SAFETENSORS
    return kind.needs_trust or (kind is Kind.DATA and names.is_pickle(path))


def _refuse_without_trust(paths: Collection[str]) -> None:
    if paths:
        raise CheckpointError(
            f"the checkpoint needs files that are pickles or code, which can run when they are loaded: "
            f"{names.listed(paths)}. If you trust the peer, fetch with --trust."
        )


def _files(layout: Layout) -> list[str]:
    return [path for path, entry in layout.listing.items() if entry.kind is FILE]


def _single_file(layout: Layout, contents: Contents, wish: Wish, wanted: Format | None) -> Choice:
    files, shards = _files(layout), contents.shards
    only = files[0] if len(files) == 1 else layout.origin and layout.origin.only_file
    if only and only in files and not wish.include:
        if wanted is names.format_of(only) and (wanted or wish.output.suffix == PurePath(only).suffix):
            return _same_format(layout, contents, wish, only)
        if wanted is None or not shards:
            ending = f"ends in {printable(suffix)}" if (suffix := PurePath(only).suffix) else "has no suffix"
            what = "one state, not a folder" if shards else f"one file, {printable(only)}"
            raise CheckpointError(f"the peer serves {what}. Give an output that {ending}.")
    if not shards or wanted is None:
        remedy = "Give a folder as the output" if layout.is_folder else "Fetch it whole, without --include"
        raise CheckpointError(f"the peer serves no single set of weights that could be written so. {remedy}.")
    skipped = set(layout.skipped)
    if not wish.include:
        _check_nothing_is_lost(layout, contents)
        if len(shards) == 1 and wanted is names.format_of(shards[0]):
            return _same_format(layout, contents, wish, shards[0])
        if keys := set(contents.metadata) - {"format"}:  # that one only says which framework saved the file
            remedy = "a folder as the output" if layout.is_folder else "an output that ends in .safetensors"
            raise CheckpointError(f"converting would lose the metadata {names.listed(keys)}. Give {remedy}.")
        skipped |= {path for path in files if path not in shards and not names.is_index(path)}
    made = Wanted(_FORMATS[wanted], lambda state: _whole_state(wish, _item("weights", state)))
    listing = {wish.output.name: Entry(FILE, _mode_of_one(layout, shards))}
    return Choice(listing, {}, {wish.output.name: made}, WEIGHTS, is_faithful=False, skipped=sorted(skipped))


def _same_format(layout: Layout, contents: Contents, wish: Wish, path: str) -> Choice:
    choice = one_file(layout, path, wish.output.name)
    if not wish.trust:
        _refuse_without_trust([path] if _may_run(path, contents.kind_of(path)) else [])
        choice = Choice(choice.listing, state=VALUES, is_faithful=False)
        _take(choice, contents, path, wish.output.name)
    choice.skipped = sorted({*layout.skipped, *_files(layout)} - {path})
    return choice


def _mode_of_one(layout: Layout, paths: Iterable[str]) -> int:
    """A file that is made from these is as private as any of them, and as the folders that they lie in."""
    mode = 0o777
    for path in paths:
        mode &= layout.listing[path].mode
        for above in PurePath(path).parents:
            entered = layout.listing[above.as_posix() if above.parts else ""].mode
            mode &= 0o700 | (0o070 if entered & 0o010 else 0) | (0o007 if entered & 0o001 else 0)
    return mode


def _check_nothing_is_lost(layout: Layout, contents: Contents) -> None:
    descriptions = (path for path in _files(layout) if names.is_description(path) and not names.is_index(path))
    if lost := {*contents.needed, *descriptions} - set(contents.shards):
        raise CheckpointError(
            f"the peer serves a folder, and one file would lose {names.listed(lost)}. Give a folder as the output."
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
