"""Whether the installed hivemind has the private hooks that this package builds on."""

from __future__ import annotations

import pkgutil
import warnings

TESTED_VERSIONS = ("1.1.12",)

_HOOKS = {
    "hivemind.dht.dht:DHT": ("_get_p2p_daemon_listen_maddr",),
    "hivemind.averaging.averager:DecentralizedAverager": (
        "_get_handle_name",
        "_run_allreduce_inplace_",
        "_step",
        "rpc_download_state",
        "rpc_join_group",
    ),
    "hivemind.averaging.matchmaking:Matchmaking": ("look_for_group",),
    "hivemind.optim.state_averager:TrainingStateAverager": (
        "_apply_averaging_results_",
        "_do",
        "_local_tensors",
        "_update_scheduler",
    ),
    "hivemind.optim.optimizer:Optimizer": (
        "_make_gradient_averager",
        "_make_state_averager",
        "_tag_along_with_zero_weight",
    ),
    "hivemind.p2p:P2P": ("BYTEORDER", "ERROR_MARKER", "HEADER_LEN", "MESSAGE_MARKER"),
    "hivemind.proto:p2pd_pb2": ("RemoveStreamHandlerRequest", "StreamHandlerRequest", "StreamOpenRequest"),
}


def check_hivemind() -> None:
    try:
        import hivemind
    except ModuleNotFoundError as error:
        if error.name != "hivemind":
            raise
        raise ModuleNotFoundError(
            "p2psync.hivemind needs hivemind. Run: pip install hivemind", name="hivemind"
        ) from None
    for owner, names in _HOOKS.items():
        for name in names:
            try:
                pkgutil.resolve_name(f"{owner}.{name}")
            except (ImportError, AttributeError):
                raise _lacking(f"{owner.partition(':')[2]}.{name}") from None
    if hivemind.__version__ not in TESTED_VERSIONS:
        warnings.warn(
            f"p2psync is tested with hivemind {', '.join(TESTED_VERSIONS)}, and this is {hivemind.__version__}. "
            "It has the hooks that p2psync uses, but may behave differently.",
            stacklevel=3,
        )


def require(instance: object, *names: str) -> None:
    """For the hooks that exist only once a constructor has run."""
    for name in names:
        if not hasattr(instance, name):
            raise _lacking(f"{type(instance).__name__}.{name}")


def _lacking(hook: str) -> ImportError:
    import hivemind

    return ImportError(
        f"hivemind {hivemind.__version__} has no {hook}, which p2psync builds on. "
        f"Upgrade p2psync, or run: pip install hivemind=={TESTED_VERSIONS[-1]}"
    )
