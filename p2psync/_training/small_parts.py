"""Schedulers, gradient scalers and random number generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from p2psync._text import printable
from p2psync._training.adapters.wrappers import unwrapped
from p2psync._training.keeper import Kept
from p2psync._training.part import Part


class ClassedPart(Part):
    """It fits only an object of the same class, whatever a framework has wrapped around either."""

    def __init__(self, subject: Any) -> None:
        super().__init__(unwrapped(subject))

    def notes(self) -> dict[str, Any]:
        return {"class": type(self.subject).__name__}

    def is_of_class(self, notes: dict[str, Any], differences: list[str]) -> bool:
        there, here = notes.get("class"), type(self.subject).__name__
        if there != here:
            differences.append(f"is {printable(there, 80)} at the peer, and {here} here")
        return there == here


class SchedulerPart(ClassedPart):
    def finished(self, kept: Any) -> Any:
        return _without_functions(kept)

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        self.is_of_class(notes, differences)
        return super().plan(own, theirs, notes, differences)


def _without_functions(state: Any) -> Any:
    """A scheduler's state is its `__dict__`, code and all. The joiner has that code, and keeps it."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not callable(value)}
    return [_without_functions(item) for item in state] if type(state) is list else state


class ScalerPart(Part):
    """`GradScaler.state_dict` waits for the GPU, so it is put off, and then called on a twin."""

    def keep(self) -> Kept:
        return self._keeper.keep_copy({**vars(self.subject), "_per_optimizer_states": {}})

    def finished(self, kept: Any) -> Any:
        twin = object.__new__(type(self.subject))
        vars(twin).update(kept)
        return twin.state_dict()

    def plan(self, own: Any, theirs: Any, notes: dict[str, Any], differences: list[str]) -> Any:
        if bool(theirs) != bool(own):
            differences.append(f"is enabled only {'at the peer' if theirs else 'here'}")
        return super().plan(own, theirs, notes, differences)


class Generators:
    """The global generators of Python, numpy and torch, and that of the model's accelerator."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def _accelerator(self) -> torch.device | None:
        device = next((parameter.device for parameter in self._model.parameters()), None)
        return None if device is None or device.type == "cpu" else device

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "cpu": torch.get_rng_state()}
        if device := self._accelerator():
            state[device.type] = torch.get_device_module(device).get_rng_state(device)
        return state

    def diverge(self, member: int) -> None:
        """Go on with other numbers than any other member that began with the same."""
        seed = random.Random(f"{member} {torch.randint(1 << 62, (), device='cpu')}").getrandbits(32)
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if (device := self._accelerator()) and device.type in state:
            torch.get_device_module(device).set_rng_state(state[device.type], device)
