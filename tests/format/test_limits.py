"""What a manifest may cost, and that `publish` refuses what a fetch would."""

import contextlib
import gc
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch

import p2psync
from p2psync._format import decoder, manifest
from tests.support import MIB, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(Sparse|quantize).*")


def forged(items, blobs=()):
    return msgpack.packb({"format": 1, "tree": ["list", *items], "blobs": blobs, "sizes": b"", "hashes": b""})


@contextlib.contextmanager
def costing_at_most(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] <= size
    finally:
        tracemalloc.stop()


N = 10_000
EMPTY = [["uint8", [0], 0]]
DENSE = {
    "small integers": forged([-20] * 5 * N),
    "strings": forged([chr(0x100 + i % 1500) * (1 + i // 5000) for i in range(N)]),
    "sets": forged([["set"]] * N),
    "dicts with metadata": forged([["ordered", 0]] * N),
    "dicts over a tensor": forged([["dict", None, 0, ["tensor", 0, 0]]] * N, EMPTY),
    "slots": forged([["tensor", 0, 4 * i] for i in range(N)], EMPTY),
    "arrays": forged([["array", "b", [0, i], 0] for i in range(N)], EMPTY),
    "sizes": forged([["size", *[-20] * 50]] * (N // 10)),
    "nested arrays": forged([["size", *[[[[-20]]] * 100] * 100]]),
    "maps": forged([["size", *[[{}] * 1000] * 50]]),
}


@pytest.mark.parametrize("data", DENSE.values(), ids=DENSE)
def test_a_manifest_costs_under_thirty_times_its_size(data, monkeypatch):
    monkeypatch.setattr(decoder, "FREE_BYTES", 0)
    with costing_at_most(30 * len(data)), contextlib.suppress(p2psync.SyncError):
        manifest.parse(data)


@pytest.mark.parametrize("item", [-20, {"id": 1000}], ids=repr)
@pytest.mark.parametrize("options", [{}, {"include": "x"}, {"into": {"w": torch.ones(1)}}], ids=list)
def test_a_whole_fetch_of_python_values_stays_under_it_too(donor, joiner, item, options):
    donor.publish(state := {"w": torch.ones(1), "x": [item] * (30_000 if item == -20 else 5000)})
    joiner.fetch(donor.ticket, include="w")
    donor.publish({"w": torch.ones(1), "x": [item]}, name="small")
    tracemalloc.start()
    joiner.fetch(donor.ticket, name="small", **options)
    overhead = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with costing_at_most(overhead + 30 * len(manifest.draft(state)[0])):
        got = joiner.fetch(donor.ticket, **options)
    assert got.state["x"] == state["x"]


def _views():
    array = np.zeros(10 * MIB, np.uint8)
    return [array.reshape(2**i, -1) for i in range(20)]


UNFETCHABLE = {
    "share their data": _views,
    "would take more than": lambda: [set() for _ in range(200_000)],
    "of shape .1, 1, 1": lambda: torch.zeros([1] * 65),
    "of shape .0, ": lambda: torch.empty(0, 2**30, 2**30),
    "inconsistent with indices": lambda: torch.sparse_coo_tensor([[4]], [1.0], (4,), check_invariants=False),
    "col_indices": lambda: torch.sparse_csr_tensor([0, 1], [9], [1.0], (1, 4), check_invariants=False),
    "max_array_len": lambda: np.zeros(1, [(f"f{i}", "u1") for i in range(5000)]),
}


@pytest.mark.parametrize("says", UNFETCHABLE)
def test_publish_refuses_what_no_peer_may_fetch(donor, joiner, says):
    donor.publish("before")
    with pytest.raises((p2psync.UnsupportedValueError, p2psync.LimitExceededError), match=says):
        donor.publish({"fine": torch.ones(1), "bad": UNFETCHABLE[says]()})
    assert joiner.fetch(donor.ticket).state == "before"


def test_long_lists_of_ordinary_values_are_within_the_limit(donor, joiner, monkeypatch):
    monkeypatch.setattr(decoder, "FREE_BYTES", 0)
    numbers = range(1000, 3000)
    for state in ([(n, n) for n in numbers], [{"id": n} for n in numbers], list(torch.ones(2000, 1)), set(numbers)):
        donor.publish(state if type(state) is list else [list(state), state])
        got = joiner.fetch(donor.ticket).state
        assert_same(got if type(state) is list else got[1], state)


def test_the_garbage_collector_is_neither_touched_nor_set_off(donor, joiner, monkeypatch):
    for name in ("enable", "disable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, None)
    state = {f"layer.{i}": row for i, row in enumerate(torch.ones(20_000, 3))}
    donor.publish(state)
    before = gc.get_stats()[0]["collections"]
    donor.publish(state)
    assert gc.get_stats()[0]["collections"] - before <= 2  # an object kept for each tensor would make it 28
    assert len(joiner.fetch(donor.ticket).state) == len(state)
