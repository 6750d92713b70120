"""Which chunk to ask of which lane, and the fetcher and server that act on it."""
