"""Programs written against the release. They use its public names alone, and run unchanged on both builds."""

import contextlib

held = contextlib.ExitStack()
"""What the running test has opened."""
