"""A job: machines that run torch.distributed's collectives together, each for one or more ranks.

A machine has one channel to each other machine. Its ranks hand it their calls, with their bytes in host memory. It
combines what its ranks have in common, so that a byte crosses a link once for each machine.
"""
