"""Unchanged scripts for Lightning, and for Trainer with ZeRO-3, between a home and a container with one port."""

import importlib.util

import pytest

from tests.distributed.beside_gloo import under_gloo, under_p2psync, weights
from tests.support import assert_same

pytestmark = [pytest.mark.heavy, pytest.mark.lab]


@pytest.mark.parametrize("name", ["lightning", "trainer_with_zero3"])
def test_it_gets_gloos_bits(internet, tmp_path, name):
    if name == "trainer_with_zero3" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed: make setup-heavy")
    container = internet.site("symmetric", ports={41234: 7000})
    machines = [
        (container, "--listen", ":7000", "--announce", f"{container.public_ip}:41234"),
        (internet.site("cone"),),
    ]
    under_p2psync(ours := tmp_path / "ours", machines, [name])
    gloo = under_gloo(tmp_path / "gloo", 2, [name])
    for rank in range(2):
        assert_same(weights(ours, name, rank), weights(gloo, name, rank))
