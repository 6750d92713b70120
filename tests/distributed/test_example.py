import contextlib
import re

import pytest

from tests.distributed.launching import ROOT, Launcher

pytestmark = pytest.mark.heavy


def test_hybrid_sharding_uses_gloo_within_each_machine_and_keeps_the_replicas_equal(tmp_path, stack):
    script = "--nproc-per-node", 2, ROOT / "examples" / "hybrid_sharding.py", "--steps", 3, "--width", 32
    on_the_cpu = {"environment": {"CUDA_VISIBLE_DEVICES": ""}}
    first = stack.enter_context(contextlib.closing(Launcher(tmp_path, "--nnodes", 2, *script, **on_the_cpu)))
    second = stack.enter_context(contextlib.closing(Launcher(tmp_path, "--join", first.ticket, *script, **on_the_cpu)))
    out = first.finish().out + second.finish().out
    assert out.count("gloo within this machine, p2psync across machines") == 4
    before, after = (re.findall(rf"loss (\S+), weights (\w+) {when}", out) for when in ("at the start", "after"))
    assert before == before[:1] * 4 and after == after[:1] * 4 and float(after[0][0]) < float(before[0][0])
