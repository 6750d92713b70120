"""Gradient averagers: most have no state worth loading, and the others load it through p2psync."""

from __future__ import annotations

from typing import Any

from hivemind.optim.grad_averager import GradientAverager
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager

from p2psync._options import NodeOptions
from p2psync.hivemind._averager import DecentralizedAverager
from p2psync.hivemind._expectations import LikeOurs
from p2psync.hivemind._parcel import Expectation


def uses_loaded_state(averager: GradientAverager) -> bool:
    """The plain method only returns the peer's gradients, which hivemind's optimizer throws away."""
    plain = (GradientAverager.load_state_from_peers, DecentralizedAverager.load_state_from_peers)
    return type(averager).load_state_from_peers not in plain


class _Adopted(DecentralizedAverager):
    def _expectation(self) -> Expectation:
        if not isinstance(self, PowerSGDGradientAverager):
            return super()._expectation()
        _, tensors, *_ = self.get_current_state()
        return LikeOurs(self.serializer, [(f"PowerSGD matrix {n}", tensor) for n, tensor in enumerate(tensors)])


def adopt(averager: Any, options: NodeOptions) -> None:
    """Put p2psync under a running averager's own `load_state_from_peers`.

    The user's factory has built it, and may be any callable, so its class can only be changed afterwards.
    """
    if not isinstance(averager, DecentralizedAverager):
        kind = type(averager)
        averager.__class__ = type(kind.__name__, (kind, _Adopted), {"__module__": kind.__module__})
        averager._join_network(options)
