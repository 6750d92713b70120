"""Whether the installed hivemind has the private hooks that this package builds on."""

from __future__ import annotations

import contextlib
import pkgutil
import warnings
from collections.abc import Iterator

TESTED_VERSIONS = ("1.1.10", "1.1.12")
# Between these, and in builds from hivemind's repository, the code that this package builds on is the same.
_KNOWN_VERSIONS = (*TESTED_VERSIONS, "1.1.11", "1.2.0.dev0")

_HOOKS = {
    "hivemind.dht.dht:DHT": ("_get_p2p_daemon_listen_maddr",),
    "hivemind.averaging.averager:DecentralizedAverager": (
        "_aggregate_with_group",
        "_get_handle_name",
        "_run_allreduce_inplace_",
        "_step",
        "rpc_download_state",
        "rpc_join_group",
    ),
    "hivemind.averaging.control:StepControl": ("wait_for_cancel",),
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
        "_update_global_epoch",
    ),
    "hivemind.optim.progress_tracker:ProgressTracker": ("_parse_swarm_progress_data",),
    "hivemind.dht:DHTNode": ("create",),
    "hivemind.p2p.p2p_daemon:Multiaddr": ("to_bytes",),
    "hivemind.p2p:P2P": ("BYTEORDER", "ERROR_MARKER", "HEADER_LEN", "MESSAGE_MARKER", "_make_process_args"),
    "hivemind.proto:p2pd_pb2": ("RemoveStreamHandlerRequest", "StreamHandlerRequest", "StreamOpenRequest"),
}


@contextlib.contextmanager
def checked_hivemind() -> Iterator[None]:
    """Surrounds this package's imports, so that what is wrong is said in plain words and not by one that fails."""
    check_hivemind()
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "hivemind":
            raise
        raise _lacking(f"{error.name} as p2psync knows it") from error


def check_hivemind() -> None:
    try:
        import hivemind
    except ImportError as error:
        if error.name != "hivemind" or not isinstance(error, ModuleNotFoundError):
            raise ImportError(
                f"hivemind is installed, but cannot be imported ({error}). "
                f"Install the packages that it needs, or run: pip install hivemind=={TESTED_VERSIONS[-1]}"
            ) from error
        raise ModuleNotFoundError(
            f"p2psync.hivemind needs hivemind. Run: pip install hivemind=={TESTED_VERSIONS[-1]}", name="hivemind"
        ) from None
    for owner, names in _HOOKS.items():
        for name in names:
            try:
                pkgutil.resolve_name(f"{owner}.{name}")
            except (ImportError, AttributeError):
                raise _lacking(f"{owner.partition(':')[2]}.{name}") from None
    if hivemind.__version__.partition(".post")[0] not in _KNOWN_VERSIONS:
        warnings.warn(
            f"p2psync is tested with hivemind {' and '.join(TESTED_VERSIONS)}, and this is {hivemind.__version__}. "
            "It has the hooks that p2psync uses, but may behave differently.",
            stacklevel=5,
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
