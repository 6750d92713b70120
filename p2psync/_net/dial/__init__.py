"""Finding a path to a peer, and opening a connection over it."""
