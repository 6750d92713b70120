"""The example of a diffusion model under Lightning, with both peers behind NAT and no third machine."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from netlab import Link
from tests.hivemind.homes import start_public_host
from tests.lab.test_port_mapping import forwards

ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.lab,
    pytest.mark.skipif(
        not all(map(importlib.util.find_spec, ["diffusers", "lightning_hivemind"])),
        reason="needs: pip install diffusers lightning && pip install --no-deps lightning-hivemind",
    ),
]

# The second peer arrives as an epoch ends, so that its very first step has a round. For that, the first one idles in
# epoch 1 until it has company, and hivemind's estimate of its samples runs ahead. It idles a step after its EMA has
# changed, since an EMA that no step has seen is not served.
WAITING = """
from examples.hivemind_two_homes import Diffusion, main
from tests.support import wait_until

def on_train_batch_end(self, *args, report=Diffusion.on_train_batch_end):
    optimizer = self.trainer.optimizers[0]
    if self._epoch == optimizer.local_epoch == 1:
        wait_until(lambda: optimizer.tracker.global_progress.num_peers > 1, 300)
    report(self, *args)

Diffusion.on_train_batch_end = on_train_batch_end
main()
"""
ARRIVING = """
from examples.hivemind_two_homes import main
from p2psync.hivemind import Optimizer
from tests.support import wait_until

def _update_global_epoch(self, *args, update=Optimizer._update_global_epoch):
    wait_until(lambda: self.local_epoch != 1 or self.tracker.global_progress.num_peers > 1, 300)
    update(self, *args)

Optimizer._update_global_epoch = _update_global_epoch
main()
"""


def test_one_mapped_port_lets_the_second_home_join_with_the_ema_and_both_train(internet, miniupnpd):
    link = Link(up_mbit=100, down_mbit=100, delay_ms=10)
    homes = [internet.site("cone", upnp=True, link=link), internet.site("symmetric", link=link)]
    relay, printed = start_public_host(homes[0], "--port-mapping")
    outside, inside = (address.partition("/p2p/")[0] for address in printed["initial_peers"])
    assert (outside, inside) == (f"/ip4/{homes[0].public_ip}/tcp/7100", f"/ip4/{homes[0].ip}/tcp/7100")
    with homes[0].entered(), pytest.raises(OSError):  # this router has no hairpin
        socket.create_connection((homes[0].public_ip, 7100), 1)
    arguments = ["--epochs", "2", *printed["initial_peers"]]
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT)}, "stdout": subprocess.PIPE, "text": True}
    first = homes[0].spawn(sys.executable, "-c", WAITING, *arguments, **options)
    assert first.stdout.readline() == "epoch 1, EMA step 1\n"
    second = homes[1].spawn(sys.executable, "-c", ARRIVING, *arguments, **options)
    said = [process.communicate()[0] for process in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)

    assert re.match(r"loaded epoch [1-9]\d* and EMA step [1-9]\d* in [\d.]+ s \(relayed\)", said[1]), said
    rounds = [re.findall(r"epoch (\d+), EMA step (\d+), averaged 100% in [\d.]+ s \(relayed\)", text) for text in said]
    # If hivemind finds no group for the second epoch, each ends that one alone.
    assert rounds[0] and rounds[0] == rounds[1], said
    assert [text.splitlines()[-1].split(",")[0] for text in said] == [f"epoch {int(rounds[0][0][0]) + 1}"] * 2, said
    relay.terminate()
    assert relay.wait() == 0 and forwards(homes[0]) == 0
