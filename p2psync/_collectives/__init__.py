"""Collectives over lanes: hivemind's rounds (`averaging`) and torch.distributed's (`job`).

Both cut their tensors into chunks, send them over a `channel` to each peer, and combine them in a `Reduction`.
"""
