"""The doctor's checks of CUDA: each path that touches a GPU, tried on a few megabytes and on loopback."""

from __future__ import annotations

import contextlib
import datetime
import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

import p2psync.distributed
from p2psync._delivery.layouts import ShardLayout
from p2psync._format.manifest import Divisible
from p2psync._net.doctor import Finding
from p2psync._node.blocking import Node
from p2psync._staging.cuda import Gpus
from p2psync._text import printable
from p2psync._training.fingerprint import Fingerprinter
from p2psync.distributed._drift.reading import Reading, pick

# Enough for the staging ring and its self-check.
_PINNED_BYTES = 1 << 30
# For each step. Only a fault takes this long.
_TIMEOUT_S = 30.0
# Several chunks, and more than a fingerprint records whole.
_SHAPE = (1024, 768)
# Tens of milliseconds, for which a stream's later work is still queued when the host goes on.
_BUSY_CYCLES = 100_000_000

_FREE_MEMORY = "Free 100 MB of the device's memory."
_REPORT = "Do not rely on this with CUDA tensors. Report it, with this output and that of nvidia-smi."


class _Wrong(Exception):
    """A check has run to its end, with another result than it must have."""


def check_cuda() -> list[Finding]:
    """Staging on each device. The other checks use the last one, which shows whether they leave the first alone."""
    if torch.version.hip or not torch.cuda.is_available():
        remedy = "If this host has an NVIDIA GPU, check nvidia-smi and install a CUDA build of torch."
        return [Finding("cuda", "not checked", f"torch {torch.__version__} sees no CUDA device.", remedy)]
    *others, last = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    was_untouched = not _has_context(0)
    staging = _staging(last)
    with torch.cuda.device(last):
        findings = [attempt(name, last) for name in CHECKS]
    findings.append(_first_device(last, was_untouched))
    return [*map(_staging, others), staging, *findings]


def attempt(name: str, device: torch.device) -> Finding:
    (check, promise), facts = CHECKS[name], {"device": str(device)}
    if check is _hivemind and importlib.util.find_spec("hivemind") is None:
        return Finding(name, "not checked", "hivemind is not installed.", "Only p2psync.hivemind needs it.", facts)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "p2psync cannot", RuntimeWarning)  # the staging check has said it
            check(device)
    except torch.OutOfMemoryError:
        return Finding(name, "not checked", f"{device} is too full.", _FREE_MEMORY, facts)
    except Exception as error:
        reason = str(error) if isinstance(error, _Wrong) else printable(repr(error), 400)
        return Finding(name, "no", f"On {device}: {reason}.", _REPORT, facts)
    return Finding(name, "yes", f"On {device}, {promise}.", facts=facts)


def _staging(device: torch.device) -> Finding:
    with contextlib.closing(Gpus(_PINNED_BYTES)) as gpus, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gpu = gpus.get(device)
    facts = {"device": str(device)}
    if gpu is not None and gpu.has_kernel:
        return Finding("cuda", "yes", f"Staging on {device} passed its self-check.", facts=facts)
    if not caught:
        return Finding("cuda", "not checked", f"{device} is too full.", _FREE_MEMORY, facts)
    remedy = "Transfers still work. Free some of the device's memory, or update the driver and torch."
    return Finding("cuda", "no", " ".join(str(warning.message) for warning in caught), remedy, facts)


def _has_context(index: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined]


def _first_device(used: torch.device, was_untouched: bool) -> Finding:
    name = "cuda context"
    if not (used.index and was_untouched):
        why = "cuda:0 was in use already." if used.index else "There is only one GPU."
        return Finding(name, "not checked", why, "It matters only where a rank's device is not cuda:0.")
    if _has_context(0):
        remedy = "Give each rank its GPU through CUDA_VISIBLE_DEVICES, and report this."
        return Finding(name, "no", f"Work on {used} made a context on cuda:0, which takes memory there.", remedy)
    return Finding(name, "yes", f"Work on {used} made no context on cuda:0.")


def _values(seed: int) -> Tensor:
    return torch.randn(_SHAPE, generator=torch.Generator().manual_seed(seed))


def _expect(tensor: Tensor, expected: Tensor, what: str) -> None:
    if not torch.equal(tensor.detach().cpu(), expected):
        raise _Wrong(f"{what} has wrong values")


def _node() -> Node:
    return Node(listen="127.0.0.1:0", stall_timeout=_TIMEOUT_S)


@contextlib.contextmanager
def _arriving_late(values: Tensor, device: torch.device) -> Iterator[Tensor]:
    """A tensor that gets these values behind other work, on a stream that is current in the block."""
    tensor, source = torch.zeros_like(values).to(device), values.to(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        torch.cuda._sleep(_BUSY_CYCLES)
        try:
            yield tensor.copy_(source)
        finally:
            stream.synchronize()


def _follow(device: torch.device) -> None:
    values, model = _values(0), {"weight": _values(1).to(device)}
    with _node() as trainer, _node() as worker:
        trainer.publish({"weight": values.to(device)}, step=0)
        with contextlib.closing(worker.follow(trainer.ticket, into=model, timeout=_TIMEOUT_S)) as versions:
            for step in (1, 2):  # the first version is written whole, and the second as patches
                next(versions)
                _expect(model["weight"], values, "the follower's model")
                values[::50, ::7] += 1
                with _arriving_late(values, device) as weight:
                    trainer.publish({"weight": weight}, step=step)


def _reshard(device: torch.device) -> None:
    whole, target = _values(0), _values(1).to(device)
    with _node() as first, _node() as second, _node() as joiner:
        for rank, (node, shard) in enumerate(zip((first, second), whole.chunk(2, dim=1), strict=True)):
            layout = ShardLayout(_SHAPE, ("Shard(1)",), (2,), (rank,))
            header = {"format": 1, "parts": {}, "shards": {"weight": layout._asdict()}}
            node.publish(Divisible({"weight": shard.to(device), "training_sync": header}))
        joiner.fetch([first.ticket, second.ticket], into={"weight": target}, timeout=_TIMEOUT_S)
    _expect(target, whole, "the tensor made from two shards")


def _backend(device: torch.device) -> None:
    values, result = _values(0), _values(1).to(device)
    with _node() as node:
        p2psync.distributed.init_process_group(node, world_size=1, timeout=datetime.timedelta(seconds=_TIMEOUT_S))
        try:
            dist.all_reduce(result)  # opening the device waits for it, which would hide a race
            with _arriving_late(values, device) as tensor:
                dist.all_gather([result], tensor, async_op=True).get_future().wait()
        finally:
            dist.destroy_process_group()
    _expect(result, values, "a collective's result")


def _fingerprint(device: torch.device) -> None:
    values = _values(0)
    with _arriving_late(values, device) as tensor:
        fingerprint = Fingerprinter().take([tensor])
        if fingerprint.first_change([tensor]) is not None or fingerprint.first_change([values]) is not None:
            raise _Wrong("a tensor that has not changed counts as changed")
        values[3, 5] += 1
        if fingerprint.first_change([values.to(device)]) is None:
            raise _Wrong("a change went unnoticed")


def _drift(device: torch.device) -> None:
    values = _values(0)
    with _arriving_late(values, device) as tensor:
        rows = Reading([pick(tensor)]).rows()
    _expect(torch.from_numpy(rows), torch.from_numpy(Reading([pick(values)]).rows()), "the sample of a weight")


def _hivemind(device: torch.device) -> None:
    import hivemind

    from p2psync.hivemind import TrainingStateAverager

    weights = [torch.nn.Parameter(_values(seed).to(device)) for seed in (0, 1)]
    with contextlib.ExitStack() as stack:
        peers: list[object] = []
        for weight in weights:
            dht = hivemind.DHT(peers, host_maddrs=["/ip4/127.0.0.1/tcp/0"], nat_port_map=False, start=True)
            stack.callback(dht.shutdown)
            options = {"params": [weight], "optimizer": torch.optim.Adam, "offload_optimizer": True}
            averager = TrainingStateAverager(dht=dht, prefix="doctor", start=True, **options)
            stack.callback(averager.shutdown)
            peers = dht.get_visible_maddrs()
        deadline, own = time.monotonic() + _TIMEOUT_S, dht.peer_id.to_bytes()
        while not ((donors := dht.get("doctor.all_averagers", latest=True)) and donors.value.keys() - {own}):
            if time.monotonic() > deadline:
                raise _Wrong("two hivemind peers on loopback did not find each other")
            time.sleep(0.1)
        averager.load_state_from_peers(timeout=_TIMEOUT_S)
    _expect(weights[1], _values(0), "the state loaded from a hivemind peer")


CHECKS: dict[str, tuple[Callable[[torch.device], None], str]] = {
    "cuda follow": (_follow, "a follower got a version and an update exactly"),
    "cuda reshard": (_reshard, "two shards were put together exactly"),
    "cuda backend": (_backend, "a collective saw the work queued before it"),
    "cuda live run": (_fingerprint, "a fingerprint told a changed tensor from an unchanged one"),
    "cuda drift": (_drift, "the check for drift read the right values"),
    "cuda hivemind": (_hivemind, "the drop-in loaded a peer's state exactly"),
}
