"""What a fingerprint sees, and what it leaves alone."""

import random

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from p2psync._training.fingerprint import Fingerprinter


def sample_only(tensors):
    """As in a fast loop over a large model, where there is no time for sums."""
    tensors = [*tensors, torch.zeros(1 << 22)]
    taker = Fingerprinter()
    taker.take(tensors)
    return taker.take(tensors), tensors


@pytest.mark.parametrize("seed", range(12))
def test_a_sample_sees_any_row_or_column_change_or_move(seed):
    rng = random.Random(seed)
    rows, columns = (rng.choice([2, 3, 8, 64, 96, 511, 768]) for _ in range(2))
    matrix = torch.randperm(rows * columns).float().view(rows, columns)
    matrix = matrix.t() if seed % 2 else matrix
    fingerprint, tensors = sample_only([torch.ones(3), matrix])
    for lines in (matrix, matrix.t()):
        for line in {0, len(lines) - 1, *rng.choices(range(len(lines)), k=6)}:
            for _ in range(2):
                lines.data[line] = -1 - lines[line]
                changed = bool(matrix.min() < 0)
                assert fingerprint.first_change(tensors) == (1 if changed else None)
        first, second = rng.sample(range(len(lines)), 2)
        lines.data[[first, second]] = lines[[second, first]]
        assert fingerprint.first_change(tensors) == 1
        lines.data[[first, second]] = lines[[second, first]]


def test_one_element_is_seen_in_a_small_state_and_wherever_there_is_time_for_sums():
    small, large = torch.zeros(300, 300), torch.zeros(2000, 2000, dtype=torch.bfloat16)
    taker = Fingerprinter()
    taker.take([small])
    for tensor, fingerprint in ((small, taker.take([small])), (large, Fingerprinter().take([large]))):
        tensor.data[7, 11] = 1e-30
        assert fingerprint.first_change([tensor]) == 0


KINDS = {
    "NaN": lambda x: (x / 0 * 0).where(x < 0.5, x),
    "scalar": lambda x: x.sum(),
    "bool": lambda x: x < 0.5,
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "complex": lambda x: (x * 1j).to(torch.complex128).conj(),
    "with gaps": lambda x: x[::2, 1::3],
    "one with a stride": lambda x: x[0, ::100],
    "expanded": lambda x: x[0].expand(5, -1),
    "channels last": lambda x: x.view(2, 4, 4, 8).contiguous(memory_format=torch.channels_last),
    "sparse": lambda x: x.to_sparse(),
    "parameter": torch.nn.Parameter,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_matches_and_other_values_do_not(kind):
    one, same, other = (KINDS[kind](torch.rand(16, 16, generator=torch.Generator().manual_seed(n))) for n in (0, 0, 1))
    fingerprint = Fingerprinter().take([torch.empty(0), one])
    assert fingerprint.first_change([torch.empty(0), same], lambda piece: piece.contiguous().clone()) is None
    assert fingerprint.first_change([torch.empty(0), other]) == 1
    assert fingerprint.first_change([torch.empty(0)]) is not None


def test_an_empty_shard_is_not_taken_for_the_one_that_had_its_place():
    taker, later = Fingerprinter(), [torch.empty(0, 5), torch.ones(2)]
    taker.take([torch.empty(0)])
    assert taker.take(later).first_change(later) is None


def test_memory_that_is_given_up_is_freed_and_never_read_again():
    weight, taker = torch.nn.Parameter(torch.ones(1000, 1000)), Fingerprinter()
    before, memory = taker.take([weight]), StorageWeakRef(weight.untyped_storage())
    weight.data = weight.data.clone()
    assert memory.expired() and before.first_change([weight]) is None
    weight.data += 1
    assert taker.take([weight]).first_change([weight]) is None
    weight.untyped_storage().resize_(0)
    assert before.first_change([weight]) == 0
    assert taker.take([weight]).first_change([weight]) is None
