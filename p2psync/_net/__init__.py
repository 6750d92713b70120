"""Dialling, listening and lanes. Knows nothing of tensors."""
