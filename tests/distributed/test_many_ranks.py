"""Five ranks on three machines, two of which can reach only the first."""

import pytest
import torch

from tests.distributed.beside_gloo import under_gloo, under_p2psync, weights
from tests.support import assert_same

pytestmark = [pytest.mark.heavy, pytest.mark.lab]

NAMES = ["ddp", "local_sgd", "fsdp2"]


def test_all_ranks_have_the_same_bits_which_are_gloos_within_rounding(internet, tmp_path):
    container = internet.site("symmetric", ports={41234: 7000})
    machines = [
        (container, "--listen", ":7000", "--announce", f"{container.public_ip}:41234", "--nproc-per-node", 2),
        (internet.site("symmetric"),),
        (internet.site("cone", "symmetric"), "--nproc-per-node", 2),
    ]
    *_, last = under_p2psync(ours := tmp_path / "ours", machines, NAMES)
    gloo = under_gloo(tmp_path / "gloo", 5, NAMES)
    for name in NAMES:
        torch.testing.assert_close(weights(ours, name), weights(gloo, name))
        for rank in range(1, 5):
            assert_same(weights(ours, name, rank), weights(ours, name), name)
    assert "ranks 0, 1) is direct" in last.err and "rank 2) is tunnel" in last.err
