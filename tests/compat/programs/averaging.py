"""A hivemind peer."""

import functools
import logging
import logging.handlers

import hivemind
import torch
from hivemind.compression import Float16Compression, NoCompression
from hivemind.utils import nested_flatten

import p2psync.hivemind
from tests.compat.programs import held

peer = {}
log = logging.handlers.BufferingHandler(10_000)
logging.getLogger("hivemind.p2psync").addHandler(log)


def open_dht(initial_peers=()):
    log.flush()
    # hivemind's default would ask the router to open a port.
    peer["dht"] = dht = hivemind.DHT(list(initial_peers), nat_port_map=False, wait_timeout=2, start=True)
    held.callback(dht.shutdown)
    return [str(address) for address in dht.get_visible_maddrs()]


def _start(cls, *args, **options):
    peer["averager"] = averager = cls(*args, dht=peer["dht"], prefix="run", start=True, **options)
    held.callback(averager.shutdown)
    return averager


def train(seed, steps):
    torch.manual_seed(seed)
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in [(700, 500), (3,)]]
    adam = functools.partial(torch.optim.Adam, lr=0.01)
    averager = _start(
        p2psync.hivemind.TrainingStateAverager, params=parameters, optimizer=adam, extra_tensors=[torch.randn(5)]
    )
    for _ in range(steps):
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        averager.step(increment_epoch=True, optimizer_step=True)


def sees_a_donor():
    found = peer["dht"].get("run.all_averagers", latest=True)
    return found is not None and any(key != peer["dht"].peer_id.to_bytes() for key in found.value)


def load():
    """Returns the paths that the state took."""
    peer["averager"].load_state_from_peers()
    return [source.path for source in peer["averager"].last_report.sources]


def state():
    averager = peer["averager"]
    tensors = [tensor.detach().clone() for tensor in (*averager.main_parameters, *averager.extra_tensors)]
    return averager.local_epoch, tensors, list(nested_flatten(averager.optimizer.state_dict()))


def average(tensors, weight, lossy):
    """Returns the result of a round of two, and what was logged."""
    group = {"target_group_size": 2, "min_group_size": 2, "min_matchmaking_time": 2, "request_timeout": 1}
    compression = Float16Compression() if lossy else NoCompression()
    averager = _start(p2psync.hivemind.DecentralizedAverager, tensors, compression=compression, **group)
    averager.step(weight=weight, timeout=90)
    with averager.get_tensors() as averaged:
        return [tensor.clone() for tensor in averaged], [record.getMessage() for record in log.buffer]
