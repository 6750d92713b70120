"""Noticing that ranks which should be equal are not. See docs/drift.md."""
