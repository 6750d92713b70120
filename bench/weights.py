"""Real weights with real optimizer state, for the rows whose figures depend on the data."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file, save_file

MODEL = "distilbert/distilgpt2"
BF16_MODEL = "HuggingFaceTB/SmolLM2-135M"
# No two share a tensor. In bf16 they come to about 1 GB.
SEVERAL_MODELS = (
    BF16_MODEL,
    "openai-community/gpt2",
    "google-bert/bert-base-cased",
    "distilbert/distilbert-base-uncased",
    MODEL,
    "sentence-transformers/all-MiniLM-L6-v2",
)
LEARNING_RATE = 5e-6
STEPS = 4
_TOKENS = 256
_CACHE = Path.home() / ".cache" / "p2psync-bench" / f"{Path(MODEL).name}-{STEPS}x{_TOKENS}-{LEARNING_RATE}.safetensors"

State = dict[str, torch.Tensor]


def trained_state() -> State:
    """Fp32 weights and both of AdamW's moments: 983 MB."""
    return _trained("weights") | _trained("moments")


def sample_of_trained_state(size: int) -> State:
    """Weights, each with both of its moments, the blocks first and as many as fit the size."""
    state = trained_state()
    names = sorted((name for name in state if "exp_avg" not in name), key=lambda name: ".h." not in name)
    weights = leading({name: state[name] for name in names}, size // 3)
    return {name + key: state[name + key].clone() for name in weights for key in ("", ".exp_avg", ".exp_avg_sq")}


def bf16_weights(*, before_last_step: bool = False) -> State:
    return {name: tensor.bfloat16() for name, tensor in _trained("before" if before_last_step else "weights").items()}


def released_bf16_weights() -> State:
    """A model that its makers published in bf16."""
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download(BF16_MODEL, "model.safetensors"))


def bf16_folder(size: int) -> Path:
    """Published weights in bf16, a safetensors file for each model, as many as fit the size."""
    from huggingface_hub import hf_hub_download

    if not (folder := _CACHE.parent / f"bf16-{size}").exists():
        _CACHE.parent.mkdir(parents=True, exist_ok=True)
        made = Path(tempfile.mkdtemp(dir=_CACHE.parent))
        for model in SEVERAL_MODELS:
            state = load_file(hf_hub_download(model, "model.safetensors"))
            matrices = {name: tensor.bfloat16() for name, tensor in state.items() if tensor.ndim == 2}  # no masks
            if size > 1 << 20 and (chosen := leading(matrices, size)):
                save_file(chosen, made / f"{Path(model).name}.safetensors")
                size -= sum(tensor.nbytes for tensor in chosen.values())
        made.rename(folder)
    return folder


def leading(state: State, size: int) -> State:
    """The state's first tensors, as many as fit the size."""
    chosen = {}
    for name, tensor in state.items():
        if tensor.nbytes <= size:
            chosen[name], size = tensor, size - tensor.nbytes
    return chosen


def _trained(part: str) -> State:
    if not _CACHE.exists():
        _CACHE.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE.parent) as folder:
            save_file(_train(), Path(folder, _CACHE.name))
            os.replace(Path(folder, _CACHE.name), _CACHE)
    prefix = f"{part}/"
    return {key.removeprefix(prefix): tensor for key, tensor in load_file(_CACHE).items() if key.startswith(prefix)}


def _train() -> State:
    """The weights before the last step and after it, and AdamW's moments. The text is from Python's reference."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = " ".join(topics["types"].split())
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=STEPS * _TOKENS).input_ids
    for batch in tokens.split(_TOKENS, dim=1):
        state = {f"before/{name}": parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for name, parameter in model.named_parameters():
        state[f"weights/{name}"] = parameter.detach()
        state |= {f"moments/{name}.{key}": optimizer.state[parameter][key] for key in ("exp_avg", "exp_avg_sq")}
    return state
