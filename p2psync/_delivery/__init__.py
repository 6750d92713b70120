"""Turning verified bytes into the caller's state: all of it, or none."""
