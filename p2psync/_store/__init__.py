"""Where a version's chunks lie: snapshots that are served, and caches that fetches fill. Knows nothing of sockets."""
