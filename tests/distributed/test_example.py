import contextlib
import re

import pytest

from tests.distributed.launching import ROOT, Launcher

pytestmark = pytest.mark.heavy


def test_diloco_lowers_the_loss_and_leaves_both_machines_with_the_same_weights(tmp_path, stack):
    script = ROOT / "examples" / "diloco.py", "--rounds", 1, "--steps", 2, "--batch", 2, "--tokens", 32
    first = stack.enter_context(contextlib.closing(Launcher(tmp_path, "--nnodes", 2, *script)))
    second = stack.enter_context(contextlib.closing(Launcher(tmp_path, "--join", first.ticket, *script)))
    one, other = (re.findall(r"loss (\S+), weights (\w+)", launcher.finish().out) for launcher in (first, second))
    (loss_before, weights_before), (loss, weights) = one
    assert one == other and weights != weights_before and float(loss) < float(loss_before)
