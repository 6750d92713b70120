"""A download that outlasts an epoch."""

import threading
import time

import pytest

SHAPES = [(500, 1000)]  # 2 MB of parameters, and 4 MB of statistics
SLOW = {"upload_limit": 2e6, "compression": "off"}


def train_briefly(peer, epochs):
    """Once a peer has the first snapshot, make this many epochs. Every state is kept."""
    peer.history = {peer.averager.local_epoch: peer.state()}

    def run():
        while not peer.averager._endpoint.core.catalog.snapshots(peer.averager._sharing.name):
            time.sleep(0.01)
        for _ in range(epochs):
            peer.step()
            peer.history[peer.averager.local_epoch] = peer.state()

    peer.stepper = threading.Thread(target=run)
    peer.stepper.start()


def history(peer):
    peer.stepper.join()
    return peer.history


@pytest.mark.parametrize(
    ("epochs", "options", "reached"),
    [(3, {}, 4), (1, {}, 1), (3, {"catch_up": False}, 1)],
    ids=["outlasts an epoch", "straddles the end of one", "switched off"],
)
def test_the_parameters_catch_up_only_when_the_download_outlasts_an_epoch(peers, run, epochs, options, reached):
    donor, joiner, _ = peers
    donor.build("state", f"{run}_state_averager", shapes=SHAPES, offload_optimizer=True, node_options=SLOW)
    donor.step()
    donor.run(train_briefly, epochs)
    joiner.build("optimizer", run, shapes=SHAPES, seed=1, **options)
    joiner.await_donors(1)
    joiner.load()
    states, report = donor.run(history), joiner.report()
    assert (report.step, report.statistics_step) == (reached, 1)
    assert joiner.state() == states[reached] | {"optimizer": states[1]["optimizer"]}
    said = "they are from epoch 4, and the optimizer statistics from epoch 1" in joiner.log("WARNING")
    assert said == (reached != 1)
