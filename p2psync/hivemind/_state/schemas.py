"""What each kind of averager demands of a peer's state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from p2psync._delivery.mismatch import describe, mismatch
from p2psync._errors import NoStateError, StateMismatchError
from p2psync._text import printable
from p2psync.hivemind._state.envelope import Schema, Spec

# Four months at an epoch a second. A scheduler is stepped once for every epoch, so a wild number would hang.
MAX_EPOCHS_AHEAD = 10_000_000

ADVICE = "Build the model, the optimizer, extra_tensors and extra_state as the other peers do, or join another run."


def entries(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of an optimizer's state_dict with their dotted paths, in the order that hivemind sends them."""
    if isinstance(value, dict | list | tuple):
        for key in sorted(value) if isinstance(value, dict) else range(len(value)):
            yield from entries(value[key], f"{path}.{key}" if path else str(key))
    else:
        yield path, value


class LikeOurs(Schema):
    """A tensor of the same shape for each of ours. In a `custom` state, more may follow."""

    def __init__(self, serializer: Any, named: Sequence[tuple[str, torch.Tensor]], *, custom: bool = False) -> None:
        super().__init__(serializer, [tensor for _, tensor in named], custom=custom)
        self._names = [name for name, _ in named]

    def check(self, metadata: Any, layout: list[str] | None, specs: Sequence[Spec]) -> None:
        differences = list(filter(None, map(self._difference, range(len(self.tensors)), specs)))
        if len(specs) < len(self.tensors) or (len(specs) > len(self.tensors) and not self._custom):
            differences.insert(0, f"it has {len(specs):,} tensors, and this peer has {len(self.tensors):,}")
        if differences:
            raise mismatch(differences, ADVICE)

    def check_tensor(self, index: int, spec: Spec) -> None:
        if index >= len(self.tensors):
            if not self._custom:
                raise mismatch([f"it has more tensors than this peer's {len(self.tensors):,}"], ADVICE)
        elif difference := self._difference(index, spec):
            raise mismatch([difference], ADVICE)

    def is_complete(self, specs: Sequence[Spec]) -> bool | None:
        return len(specs) >= len(self.tensors)

    def _difference(self, index: int, spec: Spec) -> str | None:
        (dtype, shape), ours = spec, self.tensors[index]
        if shape == tuple(ours.shape) and torch.can_cast(dtype, ours.dtype):
            return None
        here = describe("tensor", ours.dtype, tuple(ours.shape))
        return f"{self._names[index]} is {describe('tensor', dtype, shape)} at the peer, and {here} here"


class TrainingState(LikeOurs):
    """A `TrainingStateAverager`'s own tensors and optimizer entries, as they are now."""

    def __init__(self, averager: Any, *, custom: bool = False) -> None:
        self.state_dict = averager.optimizer.state_dict()
        self.entries = list(entries(self.state_dict))
        self.parameters = [parameter for group in averager.optimizer.param_groups for parameter in group["params"]]
        named = [(f"parameter {n}", p) for n, p in zip(averager.parameter_names, self.parameters, strict=True)]
        named += [(f"extra tensor {number}", tensor) for number, tensor in enumerate(averager.extra_tensors)]
        self.model_count = len(named)
        """The parameters and extra tensors, which come first."""
        named += [(f"optimizer {path}", value) for path, value in self.entries if isinstance(value, torch.Tensor)]
        super().__init__(averager.serializer, named, custom=custom)
        self._epoch, self._least_epoch = averager.local_epoch, averager._least_epoch

    @property
    def layout(self) -> list[str]:
        return [path for path, _ in self.entries]

    @property
    def statistics(self) -> range:
        """The tensors of the optimizer's "state", which sorts after its "param_groups"."""
        count = sum(isinstance(value, torch.Tensor) and path.startswith("state.") for path, value in self.entries)
        return range(len(self.tensors) - count, len(self.tensors))

    def optimizer_metadata(self) -> list[dict[str, Any]]:
        """In hivemind's format: each value as it is, and each tensor by its number among the optimizer's."""
        numbers = iter(range(len(self.entries)))
        return [
            {"type": "tensor", "index": next(numbers)}
            if isinstance(value, torch.Tensor)
            else {"type": "value", "value": value}
            for _, value in self.entries
        ]

    def check(self, metadata: Any, layout: list[str] | None, specs: Sequence[Spec]) -> None:
        self._check_epoch(metadata)
        if layout is not None and layout != self.layout:
            theirs, ours = set(layout), set(self.layout)
            raise mismatch(
                [f"optimizer {printable(path)} is only at the peer" for path in layout if path not in ours]
                + [f"optimizer {path} is only here" for path in self.layout if path not in theirs],
                ADVICE,
            )
        self._check_optimizer(metadata)
        super().check(metadata, layout, specs)

    def check_metadata(self, metadata: Any) -> None:
        self._check_epoch(metadata)
        self._check_optimizer(metadata)

    def epoch_in(self, metadata: Any) -> int:
        return int(metadata["epoch"])

    def _check_epoch(self, metadata: Any) -> None:
        """This comes first, so that a newcomer with the wrong model is no error to the peers that lead the run."""
        epoch = metadata.get("epoch") if isinstance(metadata, dict) else None
        if type(epoch) is not int or not 0 <= epoch <= max(self._epoch, self._least_epoch) + MAX_EPOCHS_AHEAD:
            raise StateMismatchError(
                f"the peer reports epoch {printable(epoch, 40)}, which is not plausible beside this peer's "
                f"{self._epoch}. If it is true, set local_epoch close to it before loading."
            )
        if epoch < self._epoch:
            raise NoStateError(f"the peer is at epoch {epoch}, behind this peer's {self._epoch}.")
        if epoch < self._least_epoch:
            raise NoStateError(f"the peer is at epoch {epoch}, and has yet to catch up with the run itself.")

    def _check_optimizer(self, metadata: dict[str, Any]) -> None:
        theirs = metadata.get("optimizer_metadata")
        count = len(theirs) if isinstance(theirs, list) else 0
        if not isinstance(theirs, list) or count != len(self.entries):
            raise mismatch([f"its optimizer has {count:,} entries, and this peer's has {len(self.entries):,}"], ADVICE)
        differences = [
            f"optimizer {path} is {printable(there, 80)} at the peer, and {printable(here, 80)} here"
            for path, there, here in zip(self.layout, theirs, self.optimizer_metadata(), strict=True)
            if not _fits(path, there, here)
        ]
        if differences:
            raise mismatch(differences, ADVICE)


def _fits(path: str, there: Any, here: dict[str, Any]) -> bool:
    """Settings and counters may differ. Where the tensors stand, and which group has which parameter, may not."""
    if here["type"] == "tensor" or path.split(".")[0:3:2] == ["param_groups", "params"]:
        return bool(there == here)
    if not (isinstance(there, dict) and there.get("type") == "value" and "value" in there):
        return False
    return not isinstance(here["value"], int | float) or isinstance(there["value"], int | float | None)
