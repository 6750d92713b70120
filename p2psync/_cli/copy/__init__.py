"""`p2psync copy`: a sender and a receiver, each here or at the far end of an SSH session."""
