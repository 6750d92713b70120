"""What the fork server does once, so that a new peer costs milliseconds."""

import ctypes
import gc
import warnings

import torch
import torch._dynamo  # an optimizer imports it

import tests.soak.peer  # noqa: F401

M_ARENA_MAX = -8

ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # glibc gives back all that is free only from its first arena
torch.set_num_threads(1)
warnings.simplefilter("ignore", FutureWarning)  # torch renames collectives
gc.freeze()
