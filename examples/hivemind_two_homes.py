"""Fine-tune a diffusion model under Lightning, from two homes that are both behind NAT, with one open port.

    alice$ p2psync relay --hivemind --port-mapping --identity relay.json     # prints two initial_peers
    alice$ python examples/hivemind_two_homes.py /ip4/203.0.113.7/tcp/7100/p2p/12D3... /ip4/192.168.1.5/tcp/7100/p2p/...
    bob$   python examples/hivemind_two_homes.py /ip4/203.0.113.7/tcp/7100/p2p/12D3... /ip4/192.168.1.5/tcp/7100/p2p/...

Whoever comes second takes over the UNet, Adam's state and the EMA, and then both train together. The models are tiny
and the pictures are noise, so that it runs on a CPU with nothing to download. It needs `diffusers`, `transformers`,
and Lightning with `lightning-hivemind`, as in docs/hivemind.md. The only line that is p2psync's is `install`.
"""

from __future__ import annotations

import argparse
import math
import re
import time
from typing import Any

import lightning
import torch
from diffusers import AutoencoderKL, DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import EMAModel
from transformers import CLIPTextConfig, CLIPTextModel

import p2psync.hivemind

BATCH, WIDTH, WORDS = 2, 32, 100
# A real step takes longer than the tiny model's, and hivemind's matchmaking counts on that.
STEP_S = 0.25


class Diffusion(lightning.LightningModule):
    def __init__(self, epochs_together: int) -> None:
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)  # stands in for from_pretrained: every peer has the same frozen parts
            self.vae = AutoencoderKL(block_out_channels=(WIDTH,)).requires_grad_(False)
            sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4}
            config = CLIPTextConfig(vocab_size=WORDS, bos_token_id=0, eos_token_id=1, **sizes)
            self.text_encoder = CLIPTextModel(config).requires_grad_(False)
        self.unet = UNet2DConditionModel(
            block_out_channels=(WIDTH, 2 * WIDTH),
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=WIDTH,
        )
        self.noise_scheduler = DDPMScheduler()
        self.ema = EMAModel(self.unet.parameters())
        self._epochs_together, self._final_epoch = epochs_together, math.inf
        self._epoch, self._round = None, None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.unet.parameters(), lr=1e-4)

    def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
        pixels, words = batch
        latents = self.vae.encode(pixels).latent_dist.sample() * self.vae.config.scaling_factor
        noise, times = torch.randn_like(latents), torch.randint(1000, (len(latents),), device=self.device)
        noisy = self.noise_scheduler.add_noise(latents, noise, times)
        time.sleep(STEP_S)
        return torch.nn.functional.mse_loss(self.unet(noisy, times, self.text_encoder(words)[0]).sample, noise)

    def on_train_batch_end(self, *_: Any) -> None:
        optimizer = self.trainer.optimizers[0]
        if self._epoch is None:
            report = optimizer.last_report
            self._epoch = report.step if report else 0  # this first step may have ended that epoch already
            if report:
                paths = ", ".join(source.path for source in report.sources)
                what = f"epoch {report.step} and EMA step {self.ema.optimization_step}"
                print(f"loaded {what} in {report.seconds:.1f} s ({paths})", flush=True)
        if self.ema.optimization_step < optimizer.local_epoch:  # a load brings its own EMA, which may be up to date
            self.ema.step(self.unet.parameters())
        if self._epoch == optimizer.local_epoch:
            return
        self._epoch = optimizer.local_epoch
        line = f"epoch {self._epoch}, EMA step {self.ema.optimization_step}"
        if (last := optimizer.grad_averager.last_round) != self._round:
            paths = ", ".join(str(member.path) for member in last.members)
            line += f", averaged {last.averaged_share:.0%} in {last.seconds:.1f} s ({paths})"
            self._round = last
            if last.averaged_share > 0:
                self._final_epoch = min(self._final_epoch, self._epoch + self._epochs_together - 1)
        self.trainer.should_stop = self._epoch >= self._final_epoch  # also if the other peer has left meanwhile
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tiny diffusion model together with another home.")
    parser.add_argument("initial_peers", nargs="+", help="what `p2psync relay --hivemind` printed")
    parser.add_argument("--epochs", type=int, default=3, help="how many to train, from the first with another peer")
    args = parser.parse_args()
    initial_peers = re.findall(r"/[\w./:-]+", " ".join(args.initial_peers))  # also pasted with its brackets

    model = Diffusion(args.epochs)
    p2psync.hivemind.install(behind_nat=True, extra_state={"ema": model.ema})
    from lightning_hivemind.strategy import HivemindStrategy

    strategy = HivemindStrategy(target_batch_size=32 * BATCH, batch_size=BATCH, initial_peers=initial_peers)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    pictures = torch.utils.data.TensorDataset(torch.randn(1000, 3, 8, 8), torch.randint(WORDS, (1000, 8)))
    trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", max_epochs=-1, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(pictures, batch_size=BATCH, shuffle=True))


if __name__ == "__main__":
    main()
