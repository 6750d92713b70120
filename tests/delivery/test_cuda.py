"""Shards on a GPU, put together on a GPU."""

import pytest
import torch

from tests.delivery.test_reshard import serve
from tests.staging.fixtures import last_gpu


@pytest.mark.parametrize("theirs", ["Shard(0)", "Shard(1)"])
def test_shards_are_put_together_in_new_tensors_and_in_place(cuda, make_node, joiner, theirs):
    whole, device = torch.randn(1001, 768), last_gpu()
    tickets = serve([make_node() for _ in range(3)], whole.to(cuda), (theirs,), (3,))
    made = joiner.fetch(tickets, device=device).state["w"]
    assert made.device == device and torch.equal(made.cpu(), whole)
    target = torch.zeros_like(whole).to(device)
    joiner.fetch(tickets, into={"w": target})
    assert torch.equal(target.cpu(), whole)
    assert joiner.fetch(tickets, into={"w": target}).report.reused_bytes == whole.nbytes
