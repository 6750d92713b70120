"""Weights that change as training changes them."""

import torch

_ELEMENTS = 1_500_000
SIZE = 2 * 2 * _ELEMENTS


def weights():
    generator = torch.Generator().manual_seed(0)
    return {name: (torch.randn(_ELEMENTS, generator=generator) * 0.02).bfloat16() for name in "ab"}


def blank():
    return {name: torch.zeros(_ELEMENTS, dtype=torch.bfloat16) for name in "ab"}


def nudge(state, seed, share=0.01):
    """Flips the last bit of some elements, in place."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in state.values():
        tensor.view(torch.int16)[torch.randint(0, _ELEMENTS, (int(share * _ELEMENTS),), generator=generator)] ^= 1
    return state


def clone(state):
    return {name: tensor.clone() for name, tensor in state.items()}
