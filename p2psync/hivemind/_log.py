"""This package speaks in hivemind's log, with its format and under its level."""

from __future__ import annotations

import logging

from hivemind.utils import get_logger

logger: logging.Logger = get_logger("hivemind.p2psync")
