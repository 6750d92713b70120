"""The state of each step, and telling which step a target holds."""

import torch

KIB = 1 << 10
_SHIFTS = 100_003
_NOISE = torch.randn(512 * KIB + _SHIFTS, generator=torch.Generator().manual_seed(0))


def state_at(step):
    """Nearly 3 MB in six chunks. One tensor never changes, one a little, and the rest wholly. Do not write to it."""
    noise = _NOISE[step * 7919 % _SHIFTS :]
    sparse = _NOISE[: 128 * KIB].clone()
    sparse[::97] += step
    return {
        "frozen": _NOISE[-64 * KIB :].view(-1, 64),
        "sparse": sparse.view(-1, 64),
        "weights": noise[: 384 * KIB].view(-1, 64),
        "more": noise[384 * KIB : 448 * KIB].view(-1, 64),
        **{f"bias{n}": noise[(448 + n) * KIB : (449 + n) * KIB].bfloat16().view(-1, 64) for n in range(6)},
        "step": torch.full((2, 3), float(step)),
    }


def copied(state, device):
    return {name: tensor.clone().to(device) for name, tensor in state.items()}


def are_equal(tensor, other):
    return tensor.dtype == other.dtype and torch.equal(tensor.detach().cpu(), other)


def step_of(state, expected=state_at):
    """The step whose state this is, in every value."""
    step = int(state["step"].detach().cpu()[0, 0])
    wanted = expected(step)
    wrong = [name for name in state | wanted if not (name in state and are_equal(state[name], wanted[name]))]
    assert not wrong, f"it is torn or wrong: {wrong} are not those of step {step}"
    return step
