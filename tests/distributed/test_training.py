"""Torch's own ways of training together, across kernel NAT, beside gloo."""

import pytest
import torch

from tests.distributed.beside_gloo import under_gloo, under_p2psync, weights
from tests.support import assert_same

pytestmark = pytest.mark.heavy

NAMES = ["ddp", "ddp_with_options", "uneven_inputs", "power_sgd", "local_sgd", "fsdp2", "tensor_parallel"]


@pytest.mark.lab
def test_two_homes_with_a_relay_get_gloos_bits(internet, tmp_path):
    machines = [(internet.site("cone"), "--relay", internet.relay().ticket), (internet.site("cone"),)]
    first, _ = under_p2psync(ours := tmp_path / "ours", machines, NAMES)
    gloo = under_gloo(tmp_path / "gloo", 2, NAMES)
    for name in NAMES:
        for rank in range(2):
            assert_same(weights(ours, name, rank), weights(gloo, name, rank), name)
    assert "rank 1) is punched" in first.err


@pytest.mark.gpu
def test_training_on_a_gpu_gives_what_it_gives_on_the_cpu(real_gpu, tmp_path):
    names = [name for name in NAMES if name != "power_sgd"]  # which draws other random numbers there
    under_p2psync(ours := tmp_path / "ours", [(None,), (None,)], names, "cuda:0")
    gloo = under_gloo(tmp_path / "gloo", 2, names)
    for name in names:
        torch.testing.assert_close(weights(ours, name), weights(gloo, name), rtol=1e-3, atol=1e-4)
        assert_same(weights(ours, name, 0), weights(ours, name, 1), name)
