"""A rank's process: `python -m p2psync.distributed._launcher.worker [--allow-drift] [-m] SCRIPT ARGUMENTS`."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import pkgutil
import runpy
import signal
import sys
import threading
import time
import traceback
import types
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from typing import cast

from p2psync._collectives.job import tracebacks
from p2psync._command_line import hide_tickets
from p2psync.distributed import _backend
from p2psync.distributed._async_save import adopting_savers
from p2psync.distributed._launcher import nested
from p2psync.distributed._launcher.client import RemoteClient
from p2psync.distributed._launcher.pipe import ADDRESS_VARIABLE

_for_good = contextlib.ExitStack()  # a thread may save after the script's last line


def _run_as_main(target: str, *, is_module: bool) -> None:
    """As `python` itself would. `runpy`'s public functions take `__main__` back after the script's last line.

    Pickle and multiprocessing look the script's classes up there, also in threads and `atexit` hooks that outlast it.
    """
    sys.modules["__main__"] = module = types.ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    path = os.path.join(os.getcwd(), target)
    # The launcher starts Python with -P, so that a file in the current folder cannot stand in for one of torch's.
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
        vars(module).update(__file__=path, __cached__=None, __loader__=loader)
        # A source loader's own `get_code` would use a cache, which goes by the file's size and second.
        code = loader.get_code("__main__") if path.endswith(".pyc") else _compile(loader.get_data(path), path)
        exec(cast(types.CodeType, code), vars(module))


def _compile(source: bytes, path: str) -> types.CodeType:
    return compile(source, path, "exec", dont_inherit=True)


def _refuse_launchers(client: RemoteClient) -> None:
    """A script that has made a collective is a rank, whatever it goes on to start."""
    while not client.has_called:
        if refusal := nested.in_main_thread():
            client.fail(refusal)
            return os.killpg(0, signal.SIGTERM)
        time.sleep(nested.LOOK_EVERY_S)


def _last_words(error: BaseException) -> str:
    """What Python is about to print, from the script's first frame on."""
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, str) else ""
    frame = error.__traceback__
    while frame and (frame.tb_frame.f_globals is globals() or frame.tb_frame.f_globals is vars(runpy)):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame))


def main() -> None:
    hide_tickets()
    allow_drift = sys.argv[1] == "--allow-drift"
    is_module = sys.argv[1 + allow_drift] == "-m"
    del sys.argv[: 1 + allow_drift + is_module]
    address = os.environ.pop(ADDRESS_VARIABLE)
    client = RemoteClient(address, functools.partial(os.killpg, 0, signal.SIGKILL))
    _backend.intercept(client, allow_drift=allow_drift)
    _for_good.enter_context(adopting_savers(client, lambda: address))
    nested.refuse_spawned_ranks()
    threading.Thread(target=_refuse_launchers, args=[client], name="p2psync launcher", daemon=True).start()
    process = os.getpid()
    try:
        _run_as_main(sys.argv[0], is_module=is_module)
    except (Exception, SystemExit) as error:
        if os.getpid() == process and (text := _last_words(error)):  # and not in a fork of the script's
            client.note_traceback("\n".join(tracebacks.shortened(text)))
        raise


if __name__ == "__main__":
    main()
