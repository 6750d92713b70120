"""Where a peer's blobs go in one file, and what makes that file whole. Nothing from the peer is trusted."""

from __future__ import annotations

import collections
import contextlib
import itertools
import mmap
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from p2psync._checkpoints.formats import pieces, safetensors_file, torch_file
from p2psync._checkpoints.layout import Kind, invalid
from p2psync._checkpoints.sink.choice import Wanted, not_flat
from p2psync._format import tree
from p2psync._format.slots import Slot
from p2psync._format.torch_dtypes import as_torch
from p2psync._format.torch_values import dress
from p2psync._store.disk_store import MAP_NORESERVE
from p2psync._store.files.held import Changed, HeldFile, address_of
from p2psync._store.files.store import StagedFile
from p2psync._text import printable


class Place(NamedTuple):
    blob: int
    offset: int
    size: int
    label: str | None = None
    """The tensor's name, where the format has names."""


class Target:
    """A file's plan, made before any data has moved."""

    def __init__(self, path: str, wanted: Wanted, skeleton: Any) -> None:
        self._kind = wanted.kind
        self._content = content = wanted.pick(skeleton)
        self._head = b""
        self.loose: list[int] = []
        """The blobs that it needs and that have no place in it, such as those of arrays, which are pickled."""
        self.places: list[Place]
        if wanted.kind is Kind.SAFETENSORS:
            if obstacle := safetensors_file.obstacle(content):
                raise not_flat(obstacle)
            self._head, by_name, self.size = safetensors_file.lay_out(content, wanted.header)
            self.places = [
                Place(content[name].blobs[0], at, content[name].nbytes, name) for name, at in by_name.items()
            ]
            return
        if wanted.kind is Kind.TORCH:
            slots = [leaf for _, leaf in tree.leaves(content) if isinstance(leaf, Slot)]
            self.loose = [blob for slot in slots if slot.kind != "tensor" for blob in slot.blobs]
            slots = list({slot.blobs[0]: slot for slot in slots if slot.kind == "tensor" and slot.nbytes}.values())
            offsets, self.size = torch_file.lay_out(slot.nbytes for slot in slots)
        else:
            slots = content if isinstance(content, list) else [content]
            if not all(isinstance(slot, Slot) and slot.kind in ("tensor", "array") for slot in slots):
                raise invalid(f"{printable(path)} is not a string of bytes")
            *offsets, self.size = itertools.accumulate((slot.nbytes for slot in slots), initial=0)
        self.places = [Place(slot.blobs[0], at, slot.nbytes) for slot, at in zip(slots, offsets, strict=True)]

    @property
    def is_verbatim(self) -> bool:
        """Whether its bytes are all the peer's."""
        return self._kind is Kind.DATA

    def finish(self, file: StagedFile, loose: Callable[[Slot], Any]) -> None:
        """Once its places are filled. `loose` builds the values that have none."""
        if self._kind is not Kind.TORCH:
            return file.write(0, self._head)
        # Never read: it only gives each tensor an address, by which its storage is known to be in its place.
        view = memoryview(mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE))
        places = {place.blob: place for place in self.places}
        dense: dict[int, torch.Tensor] = {}
        built: dict[Slot, Any] = {}

        def build(slot: Slot) -> Any:
            if slot.kind != "tensor" or (place := places.get(slot.blobs[0])) is None:
                return loose(slot)
            if place.blob not in dense:
                flat = torch.frombuffer(view[place.offset : place.offset + place.size], dtype=as_torch(slot.dtype))
                dense[place.blob] = flat.resize_(slot.shape)
            return dress(slot, dense[place.blob].detach())

        def value(_: object, leaf: Any) -> Any:
            if isinstance(leaf, Slot) and leaf not in built:
                try:
                    built[leaf] = build(leaf)
                except (RuntimeError, ValueError, TypeError, IndexError) as error:
                    raise invalid(f"it has an invalid {leaf.kind} ({printable(error)})") from None
            return built[leaf] if isinstance(leaf, Slot) else leaf

        state = tree.map_leaves(self._content, value, share=True)
        torch_file.finish(file, state, {address_of(view) + place.offset: place.offset for place in self.places})

    def places_in(self, old: HeldFile) -> Iterator[tuple[int, int]]:
        """Each blob with where an earlier version of the file probably has it. A wrong guess costs only the look."""
        spans: dict[object, collections.deque[int]] = collections.defaultdict(collections.deque)
        with contextlib.suppress(ValueError, zipfile.BadZipFile, Changed):
            for label, span in self._spans_in(old):
                spans[label, len(span)].append(span.start)
        for blob, offset, size, label in self.places:
            found = spans.get((label, size))
            if 0 <= (guess := found.popleft() if found else offset) <= old.size - size:
                yield blob, guess

    def _spans_in(self, old: HeldFile) -> Sequence[tuple[str | None, range]]:
        if self._kind is Kind.SAFETENSORS:
            return list(safetensors_file.read_header(old.reader(), old.size)[1].items())
        if self._kind is Kind.TORCH:
            return [(None, span) for name, span in torch_file.records(old.reader()).items() if "/data/" in name]
        return [(None, span) for span in pieces.cut(old.reader(), old.size)]
