"""Two peers in `Trainer.fit`, under the published `HivemindStrategy`."""

import importlib.util
import time

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import p2psync.hivemind
from tests.hivemind.peer import OURS, TRACKER, digest
from tests.hivemind.process import CALL_TIMEOUT_S
from tests.support import wait_until

# The strategy builds its own DHT, which probes the router. So it runs where there is none.
pytestmark = [
    pytest.mark.lab,
    pytest.mark.skipif(
        not importlib.util.find_spec("lightning_hivemind"),
        reason="needs: pip install lightning && pip install --no-deps lightning-hivemind",
    ),
]


def make_strategy(peer, initial_peers):
    p2psync.hivemind.install()
    from lightning_hivemind.strategy import HivemindStrategy

    peer.strategy = HivemindStrategy(
        target_batch_size=160,
        matchmaking_time=1.5,
        averager_opts={"request_timeout": 1.0},
        tracker_opts=TRACKER,
        host_maddrs=["/ip4/127.0.0.1/tcp/0"],
        initial_peers=initial_peers,
        verbose=True,
    )


def fit(peer, seed, folder, is_first):
    import lightning

    seen = {}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.5), "interval": "step"}]

        def training_step(self, batch, _):
            optimizer = self.trainer.optimizers[0]
            seen.setdefault("start", (type(optimizer), optimizer.local_epoch, optimizer.last_report))
            seen.setdefault(optimizer.local_epoch, digest(self.layer.weight))
            seen.setdefault("rates", {})[optimizer.local_epoch] = optimizer.param_groups[0]["lr"]
            if is_first and optimizer.local_epoch == 1 and not (folder / "ahead").exists():
                wait_for_company(optimizer.tracker, folder / "ahead")
            self.trainer.should_stop = optimizer.local_epoch >= 3
            time.sleep(0.05)
            return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    torch.manual_seed(seed)
    model = Model()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(strategy=peer.strategy, accelerator="cpu", max_epochs=1, **quiet)
    if not is_first:
        wait_until((folder / "ahead").exists, CALL_TIMEOUT_S)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(40_000, 8), batch_size=4))
    return seen, model.layer.weight.tolist()


def wait_for_company(tracker, invitation):
    # Or the joiner would count samples at this peer's last rate for the whole wait, and end the epoch without it.
    tracker.performance_ema.samples_per_second = 1e-3
    tracker.report_local_progress(1, samples_accumulated=0)
    invitation.touch()
    wait_until(lambda: tracker.global_progress.num_peers > 1, CALL_TIMEOUT_S)


def test_the_second_trainer_joins_the_first_and_they_train_together(lab, make_peer, tmp_path):
    host = lab.namespace("alone")
    first = make_peer(host=host)
    second = make_peer(host=host, host_maddrs=["/ip4/127.0.0.1/tcp/0"])
    for call in [peer.begin(make_strategy, first.addresses()) for peer in (first, second)]:
        call.result()
    calls = [peer.begin(fit, seed, tmp_path, peer is first) for seed, peer in enumerate((first, second))]
    (seen_first, weights_first), (seen_second, weights_second) = (call.result() for call in calls)

    kind, epoch, report = seen_second["start"]
    assert kind is OURS["optimizer"] and epoch == 1 and report.sources[0].path == "direct"
    assert seen_first["start"][1:] == (0, None)
    assert seen_second[1] == seen_first[1]
    for epoch, rate in seen_second["rates"].items():  # the donor's rate has decayed already
        assert rate == seen_first["rates"].get(epoch, rate) == pytest.approx(0.01 * 0.5 ** (epoch + 1))
    assert "Averaged gradients with 2 peers" in second.log()
    torch.testing.assert_close(torch.tensor(weights_first), torch.tensor(weights_second), atol=0.05, rtol=0)
