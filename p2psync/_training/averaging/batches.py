"""Noticing that two members train on the same batches, which makes one of them useless.

Two such members have the same batches from their first step, or from the step at which one joined the other. So only
the few batches after those moments are hashed, and the model has no hook at other times.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from blake3 import blake3
from torch.utils.hooks import RemovableHandle

from p2psync._format import tree
from p2psync._training.averaging.messages import ID_BYTES

logger = logging.getLogger("p2psync")

# So many batches in a row make one hash, so that a chance meeting in a small data set says nothing.
_IN_A_ROW = 3
_HASHES_KEPT = 64
_SAMPLED_VALUES = 1024

# The hook is a plain function, so that a model can be copied or pickled while it has it.
_watched: weakref.WeakKeyDictionary[torch.nn.Module, Witness] = weakref.WeakKeyDictionary()


def _hook(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
    is_training = not torch.compiler.is_compiling() and module.training and torch.is_grad_enabled()
    if is_training and (witness := _watched.get(module)):
        witness.see((args, kwargs))


class Witness:
    def __init__(self) -> None:
        self.hashes: tuple[bytes, ...] = ()
        self._theirs: dict[bytes, tuple[str, Sequence[bytes]]] = {}
        self._told: set[bytes] = set()
        self._row: list[bytes] | None = None
        self._handle: RemovableHandle | None = None

    def watch(self, model: torch.nn.Module | None) -> None:
        """Hash the next few batches. With no model, they will be given to `see`. Only for the training thread."""
        self.stop()
        self._row = []
        if model is not None:
            _watched[model] = self
            self._handle = model.register_forward_pre_hook(_hook, with_kwargs=True)

    def stop(self) -> None:
        self._row = None
        if self._handle is not None:
            self._handle.remove()

    def see(self, batch: object) -> None:
        if (row := self._row) is None:
            return
        tensors = [leaf for _, leaf in tree.leaves(batch) if isinstance(leaf, torch.Tensor)]
        plain = [each.detach().reshape(-1) for each in tensors if each.layout == torch.strided and not each.is_nested]
        samples = [each[:: 1 + len(each) // _SAMPLED_VALUES].tolist() for each in plain]
        row += [repr(samples).encode()]
        if len(row) == _IN_A_ROW:
            self.stop()
            if samples:
                self.hashes = (*self.hashes, blake3(b"".join(row)).digest(ID_BYTES))[-_HASHES_KEPT:]
                for member, (label, hashes) in self._theirs.copy().items():
                    self.compare(member, label, hashes)

    def compare(self, member: bytes, label: str, hashes: Sequence[bytes]) -> None:
        self._theirs[member] = label, hashes
        if member not in self._told and not set(self.hashes).isdisjoint(hashes):
            self._told.add(member)
            logger.warning(
                "averaging: this member and one on %s train on the same batches, so the second adds nothing. "
                "Shuffle the data, with a seed that includes sync.member.",
                label,
            )
