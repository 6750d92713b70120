"""Reaching hivemind's peers: streams through its libp2p daemon, and the node that they lead to."""
