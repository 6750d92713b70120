"""Collectives over lanes: hivemind's rounds (`averaging`) and torch.distributed's (`job`).

Both are an `exchange` of chunks over a channel to each peer. They differ in who takes part in each chunk, in the
arithmetic, and in whether they go on without a member that fails.
"""
