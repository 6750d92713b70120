"""What the fork server does once, so that a new peer costs milliseconds."""

import gc
import warnings

import torch
import torch._dynamo  # an optimizer imports it

import tests.soak.peer  # noqa: F401

torch.set_num_threads(1)
warnings.simplefilter("ignore", FutureWarning)  # torch renames collectives
gc.freeze()
