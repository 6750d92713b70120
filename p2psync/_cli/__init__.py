"""The `p2psync` command. Each subcommand imports what it needs only once its arguments have been checked."""

from __future__ import annotations

import gc
import sys

from p2psync._checkpoints import CheckpointError
from p2psync._cli.console import Interrupted, UsageError, interrupt_on_signals, report_failure, tell_warnings
from p2psync._command_line import hide_tickets
from p2psync._errors import SyncError
from p2psync._torch import INSTALL

# Importing torch makes a million objects that all stay alive. At the usual 700, collecting takes a fifth of the start.
_OBJECTS_PER_COLLECTION = 50_000


def main() -> None:
    """Run the command. An expected failure is one message; only a bug shows a traceback."""
    hide_tickets()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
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
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torch":
            raise
        report_failure(SyncError(f"this needs PyTorch, which is not installed. {INSTALL}"))
        sys.exit(1)
    finally:
        gc.freeze()  # or the exit would go through them all again
