"""A file that travels as its bytes does so in pieces, cut so that a tensor in it keeps its chunks when it moves."""

from __future__ import annotations

import contextlib
import itertools
import zipfile
from typing import BinaryIO

import torch

from p2psync._checkpoints.formats import torch_file
from p2psync._format.manifest import LARGE_TENSOR_BYTES
from p2psync._store.files.held import HeldFile


def cut(file: BinaryIO, size: int) -> list[range]:
    """Each large member of a zip archive is a piece, and so is what lies between two."""
    edges = {0, size}
    with contextlib.suppress(zipfile.BadZipFile):
        for span in torch_file.records(file).values():
            if len(span) >= LARGE_TENSOR_BYTES and span.start >= 0 and span.stop <= size:
                edges |= {span.start, span.stop}
    return list(itertools.starmap(range, itertools.pairwise(sorted(edges))))


def lay_over(file: HeldFile, *, numbers: bool) -> list[torch.Tensor]:
    """The dtype only guides the codec, which does better on `numbers` if it takes them for floats."""
    view, pieces = file.view(), []
    for span in cut(file.reader(), file.size):
        wide = numbers and len(span) >= LARGE_TENSOR_BYTES and len(span) % 4 == 0
        pieces.append(torch.frombuffer(view[span.start : span.stop], dtype=torch.float32 if wide else torch.uint8))
    return pieces
