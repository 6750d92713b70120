"""Versions whose bytes lie in files: served from them, or fetched straight into them."""
