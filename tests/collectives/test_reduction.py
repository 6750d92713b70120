"""The arithmetic and the patience of a reducer, without sockets."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from p2psync._collectives.averaging.chunks import TensorPart, cut
from p2psync._collectives.averaging.means import means_of
from p2psync._collectives.averaging.reducer_round import SenderLiveness
from p2psync._collectives.reduction import CHUNK_BYTES, Reduction
from p2psync._store.served import Gone


def reduction_of(own, senders, weight=1.0, alpha=1.0):
    completions = []
    chunks = cut(TensorPart(row) for row in own)
    means = means_of(chunks, weight, alpha, lambda size: memoryview(bytearray(size)))
    return Reduction([(mean, senders) for mean in means], lambda: completions.append(True)), completions


@given(st.lists(st.sampled_from([0, 0.5, 1, 1000]), min_size=2, max_size=5), st.randoms(use_true_random=False))
def test_shares_count_once_in_any_order_until_their_sender_is_excluded(weights, rng):
    dtypes = [torch.float32, torch.float64, torch.float32]  # so that each row is a chunk
    values = [[torch.full([3], rng.uniform(-1, 1), dtype=dtype) for dtype in dtypes] for _ in weights]
    own, senders = [row.clone() for row in values[0]], range(1, len(weights))
    reduction, completions = reduction_of(own, senders, weights[0])
    events = [(sender, chunk) for sender in senders for chunk in (0, 1, 2, rng.randrange(3), None)]
    rng.shuffle(events)
    counted, excluded = [{0} for _ in dtypes], set()
    for sender, chunk in events:
        if chunk is None:
            assert reduction.exclude(sender) == sum(sender not in members for members in counted)
            excluded.add(sender)
        elif sender in excluded:
            with pytest.raises(Gone):
                reduction.add(sender, chunk, (values[sender][chunk], weights[sender]))
        else:
            reduction.add(sender, chunk, (values[sender][chunk], weights[sender]))
            counted[chunk].add(sender)
    assert completions == [True]
    for chunk, members in enumerate(counted):
        total = sum(weights[member] for member in members)
        mean = sum(weights[m] * values[m][chunk] for m in members) / total if total else values[0][chunk]
        torch.testing.assert_close(own[chunk], mean)


def test_a_strided_tensor_is_read_and_written_in_its_own_places():
    matrix = torch.tensor([[1.0, 100], [3, 100]])
    reduction, _ = reduction_of([matrix[:, 0]], [1])
    reduction.add(1, 0, (torch.tensor([3.0, 5]), 1))
    assert matrix.tolist() == [[2, 100], [4, 100]]


def test_an_abandoned_round_leaves_the_tensors_alone():
    reduction, completions = reduction_of([own := torch.zeros(2)], [1])
    reduction.abandon()
    with pytest.raises(Gone):
        reduction.add(1, 0, (torch.ones(2), 1))
    assert reduction.exclude(1) == 0 and not own.any() and not completions


def test_parts_are_cut_into_chunks_as_the_protocol_says():
    half = CHUNK_BYTES // 8
    sizes = [half, half, 1, 0, 3 * half, 5]
    parts = [TensorPart(torch.empty(size)) for size in sizes] + [TensorPart(torch.empty(5, dtype=torch.bfloat16))]
    assert [chunk.numel for chunk in cut(parts)] == [2 * half, 1, 3 * half, 5, 5]


@pytest.mark.parametrize(
    ("sender", "lanes", "timeout", "seconds"),
    [
        ({}, 0, None, None),
        ({}, 0, 7, 7),
        ({"suspect": True}, 0, None, 1),
        ({"started": True}, 0, None, 5),
        ({"started": True}, 4, None, 30),
        ({"started": True}, 4, 60, 60),
    ],
)
def test_a_silent_sender_is_given_up_when_the_manual_says(sender, lanes, timeout, seconds):
    liveness = SenderLiveness(**sender)
    liveness.verdict(0, 0, lanes, timeout, 30)
    assert next((n for n in range(1, 200) if liveness.verdict(1, 0, lanes, timeout, 30)), None) == seconds


def test_a_sender_that_talks_is_never_given_up():
    liveness = SenderLiveness(started=True, suspect=True)
    assert not any(liveness.verdict(0.5, heard, 1, 2, 30) for heard in range(200))
