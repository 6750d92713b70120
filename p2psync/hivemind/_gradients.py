"""Gradient averagers: all average over lanes, and the few that have a state worth loading load it through p2psync."""

from __future__ import annotations

from typing import Any

from hivemind.optim.grad_averager import GradientAverager
from hivemind.optim.power_sgd_averager import PowerSGDGradientAverager

from p2psync._options import NodeOptions
from p2psync._staging import Stager, Streams
from p2psync.hivemind._averager import DecentralizedAverager
from p2psync.hivemind._state.envelope import Schema
from p2psync.hivemind._state.schemas import LikeOurs


def uses_loaded_state(averager: GradientAverager) -> bool:
    """The plain method only returns the peer's gradients, which hivemind's optimizer throws away."""
    plain = (GradientAverager.load_state_from_peers, DecentralizedAverager.load_state_from_peers)
    return type(averager).load_state_from_peers not in plain


class _Adopted(DecentralizedAverager):
    def _schema(self, stager: Stager, streams: Streams) -> Schema:
        if not isinstance(self, PowerSGDGradientAverager):
            return super()._schema(stager, streams)
        _, tensors, *_ = self.get_current_state()
        return LikeOurs(self.serializer, [(f"PowerSGD matrix {n}", tensor) for n, tensor in enumerate(tensors)])


def build_adopted(factory: Any, options: NodeOptions, /, **kwargs: Any) -> Any:
    """A running averager from the user's factory, with p2psync under its own methods.

    The factory may be any callable, so the class can only be changed afterwards: before the fork, if it heeds `start`.
    """
    averager = (factory or GradientAverager)(**kwargs | {"start": False})
    if not isinstance(averager, DecentralizedAverager):
        kind = type(averager)
        averager.__class__ = type(kind.__name__, (kind, _Adopted), {"__module__": kind.__module__})
        averager._node_options = options
        if averager.is_alive():
            averager._join_network(options)
    if not averager.is_alive():
        averager.run_in_background(await_ready=True)
    return averager
