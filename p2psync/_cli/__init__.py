"""The `p2psync` command. Each subcommand imports torch only once its arguments have been checked."""

from __future__ import annotations

import sys

from p2psync._cli.console import Interrupted, UsageError, interrupt_on_signals, report_failure, tell_warnings
from p2psync._errors import SyncError
from p2psync._state.checkpoints import CheckpointError


def main() -> None:
    """Run the command. An expected failure is one message; only a bug shows a traceback."""
    interrupt_on_signals()
    tell_warnings()
    try:
        from p2psync._cli.app import app

        app(prog_name="p2psync")
    except Interrupted as interrupt:
        report_failure(interrupt)
        sys.exit(interrupt.code)
    except UsageError as error:
        report_failure(error)
        sys.exit(2)
    except (SyncError, CheckpointError, OSError, MemoryError) as error:
        report_failure(error)
        sys.exit(1)
