"""The training scripts that `bench.local_training` simulates. Both learn the King James Bible (Debian's bible-kjv)."""

from __future__ import annotations

import functools
import shutil
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from bench.results import Unavailable

Batch = torch.Tensor
GPT = "distilbert/distilgpt2"


@dataclass(frozen=True, eq=False)
class Task:
    model: Callable[[], nn.Module]
    """Maps a batch to its loss."""
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
    tokens: Callable[[], torch.Tensor]
    steps: int
    batch: int
    context: int
    held_out: int
    """Sequences."""
    decays: bool = True

    def rate_at(self, step: float) -> float:
        """The script's schedule: a short warm-up, and then a linear decay to zero or a constant rate."""
        return max(min((step + 1) / (0.03 * self.steps), 1 - self.decays * step / self.steps), 0)

    def draw(self, generator: torch.Generator) -> Batch:
        train = self._split[0]
        return train[torch.randint(len(train), (self.batch,), generator=generator)]

    def loss(self, model: nn.Module) -> float:
        with torch.no_grad():
            parts = self._split[1].split(self.batch * 4)
            return sum(model(part).item() * len(part) for part in parts) / self.held_out

    @functools.cached_property
    def _split(self) -> tuple[Batch, Batch]:
        rows = self.tokens().unfold(0, self.context + 1, self.context + 1)
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        return rows[self.held_out :], rows[: self.held_out]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.attend(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mix(x)


class Characters(nn.Module):
    def __init__(self, width: int = 64, context: int = 32) -> None:
        super().__init__()
        self.embed, self.places = nn.Embedding(96, width), nn.Parameter(0.1 * torch.randn(context, width))
        nn.init.normal_(self.embed.weight, std=0.1)
        self.body = nn.Sequential(Block(width), Block(width), nn.LayerNorm(width), nn.Linear(width, 96))

    def forward(self, batch: Batch) -> torch.Tensor:
        logits = self.body(self.embed(batch[:, :-1]) + self.places)
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@functools.cache
def text() -> str:
    if not shutil.which("bible"):
        raise Unavailable("needs the text of Debian's bible-kjv package")
    return " ".join(subprocess.check_output(["bible", "-l100000", "gen1:1-rev22:21"], text=True).split())


def characters() -> torch.Tensor:
    return torch.frombuffer(bytearray(text(), "ascii"), dtype=torch.uint8).long() - 32


ADAMW = Task(Characters, functools.partial(torch.optim.AdamW, lr=3e-3, fused=True), characters, 800, 8, 32, 1024)
SGD = Task(Characters, functools.partial(torch.optim.SGD, lr=1.0, foreach=True), characters, 800, 8, 32, 1024)


class Pretrained(nn.Module):
    """distilgpt2 with its embeddings frozen. Its head scores only the tokens that the text has, which a CPU
    can afford."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.body = AutoModel.from_pretrained(GPT).eval()
        self.body.wte.requires_grad_(False)
        self.body.wte.weight.data = self.body.wte.weight[_words()[0]]

    def forward(self, batch: Batch) -> torch.Tensor:
        logits = self.body(batch[:, :-1], use_cache=False).last_hidden_state @ self.body.wte.weight.T
        return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@functools.cache
def _words() -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens that the first books have, and those books as indices into them."""
    from transformers import AutoTokenizer

    return torch.tensor(AutoTokenizer.from_pretrained(GPT)(text()[:800_000], verbose=False).input_ids).unique(
        return_inverse=True
    )


FINE_TUNE = Task(
    Pretrained, functools.partial(torch.optim.AdamW, lr=1e-4, fused=True), lambda: _words()[1], 100, 2, 32, 128
)
