"""Trees, manifests, snapshots, the chunk cache and checkpoint files. Knows nothing of sockets."""
