"""`p2psync run`. The launcher's process has the machine's one node, and each rank is a process that talks to it."""
