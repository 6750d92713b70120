"""Admitting lanes and answering their requests."""
