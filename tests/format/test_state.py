"""A state comes back with the same structure, types and bits."""

import collections
import io
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import p2psync
from p2psync._format.dtypes import QUANTIZED
from p2psync._format.torch_dtypes import DTYPES
from tests.support import MIB, assert_same, noise

pytestmark = pytest.mark.filterwarnings("ignore:.*(Sparse|quantize|ComplexHalf|nested|TypedStorage).*")


@pytest.fixture(scope="module")
def nodes():
    with p2psync.Node(listen="127.0.0.1:0") as donor, p2psync.Node(listen=None) as joiner:
        yield donor, joiner


@pytest.fixture(scope="module")
def send(nodes):
    def send(state, **options):
        nodes[0].publish(state)
        return nodes[1].fetch(nodes[0].ticket, **options)

    return send


def test_python_values_keep_their_types(send):
    state = {
        "ordered": collections.OrderedDict(b=1, a=2),
        "counter": collections.Counter({30: 1, 80: 2}),
        "sequences": [(), [], (1, [2, (3,)]), {}, set(), {1, "a", (2, 3)}, frozenset({4})],
        "numbers": [None, True, False, 0, -1, 2**63, 2**64, -(2**63) - 1, 7**200, 1 + 2j],
        "floats": [0.1, -0.0, float("inf"), float("nan")],
        "text": ["", "é\n\x00", "\ud800", b"", b"\xff", bytes(range(256)) * 5000],
        "torch": [torch.bfloat16, torch.qint8, torch.device("cuda:3"), torch.device("cpu"), torch.Size([2, 3])],
        7: "an int key",
        (1, "a"): "a tuple key",
        None: {2.5: 1, b"k": 2, torch.float16: 3, np.int32(4): 5},
    }
    assert_same(send(state).state, state)


@pytest.mark.parametrize("state", [None, 5, {}, [], torch.arange(3), torch.empty(0)], ids=repr)
def test_the_state_itself_may_be_anything(send, state):
    assert_same(send(state).state, state)


def test_numpy_values_keep_their_dtypes(send):
    record = np.dtype([("a", "<i2"), ("b", ">f8", (2,)), ("c", [("d", "U3")])])
    frozen = np.arange(5)
    frozen.flags.writeable = False
    state = [
        *(np.arange(6).astype(kind).reshape(2, 3) for kind in ["?", "i1", ">u4", "f2", "c16", "U4", "S2", "M8[s]"]),
        np.ones(3, record),
        np.arange(24.0).reshape(2, 3, 4).T[::-1],
        np.array(3.5),
        np.empty((0, 4)),
        np.broadcast_to(np.arange(3), (2, 3)),
        frozen,
        *(np.float32(1.5), np.float64(2.5), np.bool_(True), np.uint64(2**64 - 1), np.str_("é"), np.str_("")),
        *(np.bytes_(b"x"), np.datetime64("2020-01-01"), np.ones(1, record)[0]),
    ]
    assert_same(send(state).state, state)


def test_random_number_generators_continue_alike(send):
    generator = np.random.default_rng(1)
    state = [torch.get_rng_state(), np.random.get_state(), random.getstate(), generator.bit_generator.state]
    got = send(state).state

    def draw():
        return torch.rand(3).tolist(), np.random.rand(3).tolist(), random.random(), generator.random()

    expected = draw()
    torch.set_rng_state(got[0])
    np.random.set_state(got[1])
    random.setstate(got[2])
    generator.bit_generator.state = got[3]
    assert draw() == expected


def test_every_dtype_travels_at_its_own_width(send):
    raw = noise(1 / 16)
    state = {name: raw.roll(i).view(dtype) for i, (name, dtype) in enumerate(DTYPES.items()) if name not in QUANTIZED}
    state["bool"] = raw % 2 == 0
    got = send(state)
    assert {"bfloat16", "float8_e4m3fn", "complex128", "uint16"} < state.keys()
    assert got.report.total_bytes == len(state) * len(raw)
    for name, tensor in state.items():
        assert (got.state[name].dtype, got.state[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(got.state[name].view(torch.uint8), tensor.view(torch.uint8))


def test_quantized_tensors_keep_their_scales(send):
    values = torch.randn(3, 5)
    state = [torch.quantize_per_tensor(values, 0.1, 1, DTYPES[name]) for name in QUANTIZED]
    state.append(torch.quantize_per_channel(values, torch.rand(3) + 0.1, torch.tensor([0, 1, 2]), 0, torch.qint8))
    state.append(state[0].t())
    assert_same(send(state).state, state)


def test_any_strides_give_the_same_values_and_the_same_version(send):
    base = torch.randn(4, 6, 50, 700)
    state = [
        torch.tensor(2.5),
        torch.empty(3, 0, 2),
        base.transpose(0, 3),
        base[1:, ::2, 3:9, 1::3],
        torch.arange(4.0).expand(3, 4),
        base.contiguous(memory_format=torch.channels_last),
        torch.randn(5, dtype=torch.complex64).conj(),
    ]
    got = send(state)
    assert_same(got.state, state)
    assert send([tensor.resolve_conj().contiguous() for tensor in state]).version == got.version


def test_sparse_tensors_stay_sparse(send):
    dense = torch.randn(6, 8) * (torch.rand(6, 8) < 0.3)
    uncoalesced = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (10**6,))
    state = [dense.to_sparse(), dense.to_sparse(1), uncoalesced, torch.zeros(3, 3).to_sparse()]
    state += [dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2)), dense.to_sparse_bsc((2, 2))]
    got = send(state)
    assert_same(got.state, state)
    assert [tensor.is_coalesced() for tensor in got.state[:3]] == [True, True, False]
    assert got.report.total_bytes < 10**4


def test_a_module_state_dict_keeps_its_metadata_and_parameters(send):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    model[0].bias.requires_grad_(False)
    for state in (model.state_dict(), model.state_dict(keep_vars=True)):
        got = send(state).state
        assert_same(got, state)
        assert got._metadata["1"]["version"] == 2


def test_tied_tensors_travel_once_and_stay_tied(send):
    weight = noise(3)
    got = send({"embed": weight, "head": weight.detach(), "equal": torch.ones(2), "not tied": torch.ones(2)})
    assert got.state["embed"] is got.state["head"]
    assert got.state["equal"].data_ptr() != got.state["not tied"].data_ptr()
    assert got.report.total_bytes == 3 * MIB + 16
    assert got.report.wire_bytes < 3.1 * MIB


def test_equal_chunks_travel_once_and_come_back_apart(send):
    got = send([torch.zeros(2 * MIB), torch.zeros(2 * MIB)])
    assert got.report.wire_bytes < 1.1 * MIB
    got.state[0] += 1
    assert not got.state[1].any()


def test_a_hundred_thousand_tiny_tensors(send):
    state = {f"layer.{i}": row for i, row in enumerate(torch.randn(100_000, 3))}
    got = send(state).state
    assert list(got) == list(state)
    assert torch.equal(torch.stack(list(got.values())), torch.stack(list(state.values())))


def test_a_tensor_over_four_gibibytes(make_node):
    # Expanded and mostly repeated, to spare the test machine; the marks tell every part of it apart.
    rows = 4100
    pattern = noise(1)
    marked = torch.as_strided(torch.cat([pattern, noise(1, seed=1)]), (rows, MIB), (1, 1))
    donor = make_node()
    donor.publish({"huge": marked, "after": torch.arange(5)})
    got = make_node(listen=None).fetch(donor.ticket)
    donor.close()
    assert got.report.total_bytes > 2**32 and got.report.reused_bytes == 0
    assert all(np.array_equal(got.state["huge"][row].numpy(), marked[row].numpy()) for row in range(rows))
    assert got.state["after"].tolist() == [0, 1, 2, 3, 4]


def test_fetched_tensors_are_the_callers_own(nodes, send):
    state = {"a": torch.randn(10, 10), "b": noise(2)}
    first = send(state).state
    saved = io.BytesIO()
    torch.save(first["a"], saved)
    assert saved.tell() < 10_000
    first["a"].requires_grad_().sum().backward()
    first["b"].zero_()
    assert_same(nodes[1].fetch(nodes[0].ticket).state, state)
    assert not first["b"].any()


def test_publish_takes_a_snapshot(nodes):
    tensor, array, numbers = torch.zeros(5), np.zeros(5), [1]
    nodes[0].publish([tensor, array, numbers])
    tensor += 1
    array += 1
    numbers.append(2)
    assert_same(nodes[1].fetch(nodes[0].ticket).state, [torch.zeros(5), np.zeros(5), [1]])


def _cycle():
    loop = []
    loop.append(loop)
    return loop


def _nested():
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize(
    ("value", "says"),
    [
        (object(), "builtins.object"),
        (lambda: None, "function"),
        (torch.nn.Linear(1, 1), "Publish its state_dict"),
        (np.array([{}]), "dtype object"),
        (torch.empty(2, device="meta"), "meta device"),
        (collections.namedtuple("Point", "x")(1), "Point"),
        (collections.defaultdict(list), "defaultdict"),
        ({torch.ones(1): 1}, "as a key"),
        (_nested(), "nested"),
        (_cycle(), "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused_by_its_path_and_changes_nothing(nodes, value, says):
    nodes[0].publish("before")
    with pytest.raises(p2psync.UnsupportedValueError, match=rf"extra\.1\.bad.*{says}"):
        nodes[0].publish({"fine": torch.ones(1), "extra": [0, {"bad": value}]})
    assert nodes[1].fetch(nodes[0].ticket).state == "before"


def test_include_fetches_only_what_matches(send):
    state = {
        "model": {"h.0.w": noise(2, 1), "h.1.w": noise(2, 2), "bias": torch.ones(3)},
        "optimizer": [noise(2, 3), {"lr": 0.1}],
        "epoch": 4,
    }
    got = send(state, include=["model.h.1.*", "*.bias", "epoch"])
    assert_same(got.state, {"model": {"h.1.w": noise(2, 2), "bias": torch.ones(3)}, "epoch": 4})
    assert got.report.total_bytes == 2 * MIB + 12
    assert got.report.wire_bytes < 2.1 * MIB
    assert_same(send(state, include="optimizer.1").state, {"optimizer": [None, {"lr": 0.1}]})
    with pytest.raises(p2psync.StateMismatchError, match="include='modle'.*model.h.0.w"):
        send(state, include=["model", "modle"])


def _tensor(dtype, shape, seed):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 100).to(dtype)


_keys = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
_tensors = st.builds(
    _tensor,
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64]),
    st.lists(st.sampled_from([0, 1, 3, 17, 600]), max_size=2),
    st.integers(0, 3),
)
_trees = st.recursive(
    _keys | st.floats() | _tensors | st.frozensets(_keys),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(_keys, inner),
    max_leaves=25,
)


@settings(max_examples=60)
@given(_trees)
def test_any_tree_comes_back_the_same(send, state):
    assert_same(send(state).state, state)
