"""Signal handlers that look at the target and then raise, as one does that saves a checkpoint on preemption."""

import contextlib
import signal
import sys


class Alarm(TimeoutError):
    """An `OSError`, which code that expects such errors from its sockets and files could take for one of those."""


RAISED = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: SystemExit, signal.SIGALRM: Alarm}


class Interrupts:
    """Outside `armed`, the signals do nothing."""

    def __init__(self):
        self._glance = None
        self.raised, self.moments = None, 0
        for number in RAISED:
            signal.signal(number, self._handle)
        sys.unraisablehook = self._note_lost

    @contextlib.contextmanager
    def armed(self, glance, aim):
        """`aim` is None, or a signal and the number of the moment in p2psync's code at which it is to come."""

        def watch(frame, event, _):
            # Python runs handlers as a function begins and as a built-in returns.
            if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith("p2psync."):
                self.moments += 1
                if self.moments == aim[1]:
                    signal.raise_signal(aim[0])

        self.raised, self.moments = None, 0
        try:
            sys.setprofile(aim and watch)
            self._glance = glance
            yield
        finally:
            self.disarm()

    def disarm(self):
        self._glance = None
        sys.setprofile(None)

    def _handle(self, number, _):
        glance, self._glance = self._glance, None
        if glance is not None:
            with contextlib.suppress(OSError):  # it has no descriptor to look with
                glance()
            self.raised = RAISED[number]
            raise self.raised

    def _note_lost(self, lost):
        """Python itself drops what a handler raises inside a finalizer."""
        if lost.exc_type is self.raised:
            self.raised = None
        else:
            sys.__unraisablehook__(lost)
