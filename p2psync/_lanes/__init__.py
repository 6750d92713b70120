"""Keeping the right number of connections to one peer at work. Knows nothing of what they carry."""
