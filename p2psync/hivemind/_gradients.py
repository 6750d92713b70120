"""hivemind's other averagers. All average over lanes, and those with a state worth loading load it by p2psync."""

from __future__ import annotations

from typing import Any

from hivemind.optim import grad_averager, power_sgd_averager, training_averager

from p2psync._options import NodeOptions
from p2psync._staging import Stager, Streams
from p2psync.hivemind._averager import DecentralizedAverager
from p2psync.hivemind._state.envelope import Schema
from p2psync.hivemind._state.schemas import LikeOurs

# `install` replaces the names in hivemind's modules.
_Gradients: Any = grad_averager.GradientAverager
_PowerSGD: Any = power_sgd_averager.PowerSGDGradientAverager
_Training: Any = training_averager.TrainingAverager


def uses_loaded_state(averager: Any) -> bool:
    """The plain method only returns the peer's gradients, which hivemind's optimizer throws away."""
    plain = (_Gradients.load_state_from_peers, DecentralizedAverager.load_state_from_peers)
    return type(averager).load_state_from_peers not in plain


class _Adopted(DecentralizedAverager):
    """Goes under a class of hivemind's. Those copy what they load without a check, so the check is made here."""

    def _schema(self, stager: Stager, streams: Streams) -> Schema:
        if isinstance(self, _PowerSGD):
            _, tensors, *_ = self.get_current_state()
            return LikeOurs(self.serializer, [(f"PowerSGD matrix {n}", tensor) for n, tensor in enumerate(tensors)])
        if isinstance(self, _Training):
            own = [*(p for group in self.opt.param_groups for p in group["params"]), *self.extra_tensors]
            return LikeOurs(self.serializer, [(f"tensor {n}", tensor) for n, tensor in enumerate(own)], custom=True)
        return super()._schema(stager, streams)


class GradientAverager(_Gradients, _Adopted):
    """hivemind's class, with p2psync under it."""


class PowerSGDGradientAverager(_PowerSGD, GradientAverager):
    """hivemind's class, with p2psync under it."""


class TrainingAverager(_Training, _Adopted):
    """hivemind's class, with p2psync under it."""


def build_adopted(factory: Any, options: NodeOptions, /, *, may_share: bool = True, **kwargs: Any) -> Any:
    """A running averager from the user's factory, with p2psync under its own methods.

    The factory may be any callable, so the class can only be changed afterwards: before the fork, if it heeds `start`.
    """
    averager = (factory or _Gradients)(**kwargs | {"start": False})
    if not isinstance(averager, DecentralizedAverager):
        kind = type(averager)
        averager.__class__ = type(kind.__name__, (kind, _Adopted), {"__module__": kind.__module__})
        averager._node_options = options
        if averager.is_alive():
            averager._join_network(options)
    if not (may_share and uses_loaded_state(averager)):
        averager.allow_state_sharing = False  # else stock peers would download the gradients
    if not averager.is_alive():
        averager.run_in_background(await_ready=True)
    return averager
