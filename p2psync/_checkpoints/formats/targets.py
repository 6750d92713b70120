"""Where a peer's blobs go in a file that is made from values, and what makes that file whole.

Nothing from the peer is trusted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from p2psync import _torch
from p2psync._checkpoints import CheckpointError
from p2psync._checkpoints.contents import Kind
from p2psync._checkpoints.formats import pieces, safetensors_file
from p2psync._checkpoints.formats.tensors import tensors_in
from p2psync._format import tree
from p2psync._format.slots import Slot
from p2psync._store.files.held import HeldFile
from p2psync._store.files.store import StagedFile


class Wanted(NamedTuple):
    kind: Kind
    """`SAFETENSORS` or `TORCH`."""
    pick: Callable[[Any], Any]
    """Takes its contents from the skeleton of its state."""


class Place(NamedTuple):
    blob: int
    offset: int
    size: int
    label: str = ""
    """The tensor's name, where the format has names."""


class Target:
    """A file's plan, made before any data has moved."""

    def __init__(self, wanted: Wanted, skeleton: Any) -> None:
        self._kind = wanted.kind
        self._content = content = wanted.pick(skeleton)
        self.loose: list[int] = []
        """The blobs that it needs and that have no place in it, such as those of arrays, which are pickled."""
        if wanted.kind is Kind.SAFETENSORS:
            if obstacle := safetensors_file.obstacle(content):
                raise _not_flat(obstacle)
            self._head, by_name, self.size = safetensors_file.lay_out(content)
            self.places = [Place(content[it].blobs[0], at, content[it].nbytes, it) for it, at in by_name.items()]
            return
        _torch.require("without --trust, writing a torch.save file")
        from p2psync._checkpoints.formats import torch_file

        slots = [leaf for _, leaf in tree.leaves(content) if isinstance(leaf, Slot)]
        self.loose = [blob for slot in slots if slot.kind != "tensor" for blob in slot.blobs]
        slots = list({slot.blobs[0]: slot for slot in slots if slot.kind == "tensor" and slot.nbytes}.values())
        offsets, self.size = torch_file.lay_out(slot.nbytes for slot in slots)
        self.places = [Place(slot.blobs[0], at, slot.nbytes) for slot, at in zip(slots, offsets, strict=True)]

    def finish(self, file: StagedFile, loose: Callable[[Slot], Any]) -> None:
        """Once its places are filled. `loose` builds the values that have none."""
        if self._kind is Kind.SAFETENSORS:
            return file.write(0, self._head)
        from p2psync._checkpoints.formats import torch_file

        torch_file.write(file, self._content, {place.blob: place.offset for place in self.places}, loose)

    def places_in(self, old: HeldFile) -> Iterator[tuple[int, int]]:
        """Each blob with where an earlier version of the file probably has it. A wrong guess costs only the look."""
        is_named = self._kind is Kind.SAFETENSORS
        spans = {it.span: it.name * is_named for it in tensors_in(old.path, old)}
        wanted = [(place.label, place.size) for place in self.places]
        found = pieces.find(wanted, [(name, span) for span, name in spans.items()])
        for (blob, offset, size, _), start in zip(self.places, found, strict=True):
            if 0 <= (guess := offset if start is None else start) <= old.size - size:
                yield blob, guess


def _not_flat(obstacle: str) -> CheckpointError:
    return CheckpointError(
        f"a safetensors file holds only named, dense tensors, and this state does not fit: {obstacle}. "
        "Give an output that ends in .pt, or pick a part with --include, such as --include model."
    )
