"""Taking turns: the training thread runs blocks, and server threads hold the run still between them.

Ctrl-C may raise between any two instructions of the training thread, and holding it back would cost every step.
So that thread takes no lock but a built-in one in a `with`, and a block counts as failed until its end says otherwise.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from p2psync._errors import SyncError
from p2psync._format import manifest
from p2psync._node.api import Patience, Position, Still, Torn
from p2psync._store.live import POLL_S
from p2psync._training.fingerprint import Fingerprinter
from p2psync._training.state import Capture, Parts

logger = logging.getLogger("p2psync")

# A peer waits this long for the end of a block that is due, or for a step just ahead of the run.
_SOON_S = 5.0
# The next step is due until twice the last one's time has passed, and this much for the shortest steps' jitter.
_JITTER_S = 0.05
# A state that has changed outside a block may change back. Looking for that takes at most this share of the time.
_LOOK_AGAIN_S, _LOOKING_SHARE = 0.5, 0.02
# A peer shows 80 characters of what it waits for, and the end of a name says the most.
_NAME_SHOWN = 36
_STEPPING = "finishing a step"
_FAILED = "yet to complete an update since one failed"


class Activity(enum.StrEnum):
    """What a block is for, as a joiner is told while it waits."""

    UPDATING = "inside an update"
    PAUSED = "paused"
    LOADING = "loading a state itself"


class _WatchedExit:
    """An `__exit__` that lets a block tell when its `with` statement is over, even if Ctrl-C kept it from running.

    The statement looks the method up before it enters, and lets go of the result when it ends, however it ends.
    """

    def __get__(self, block: Block | None, _: type) -> Callable[..., None]:
        if block is None:
            return Block.end
        bound = functools.partial(Block.end, block)
        if block.thread is None:
            block.statement = weakref.ref(bound)
        return bound


class Block(contextlib.ContextDecorator):
    """A stretch of code in which the state may change, and is not served."""

    def __init__(
        self, run: LiveRun, activity: Activity, mends: bool, undone: Callable[[BaseException], bool] | None
    ) -> None:
        self._run = run
        self.activity = activity
        self.mends = mends
        self.undone = undone
        self.thread: int | None = None
        self.statement: Callable[[], object] | None = None
        self.final_step: int | None = None
        self.serves = True
        self._ended = False

    def _recreate_cm(self) -> Block:
        return Block(self._run, self.activity, self.mends, self.undone)

    @property
    def is_running(self) -> bool:
        return not self._ended and (self.statement is None or self.statement() is not None)

    def __enter__(self) -> None:
        if not self.is_running:  # somebody has only looked at `__exit__`
            self.statement = None
        self.thread = threading.get_ident()
        try:
            self._run.begin(self)
        except BaseException:
            self._ended = True
            raise

    def end(self, _: object = None, error: BaseException | None = None, __: object = None) -> None:
        try:
            self._run.end(self, error)
        finally:
            self._ended = True

    def is_awaited(self, step: int) -> bool:
        """Whether a peer is waiting for a state that this block would leave at that step."""
        return self._run.is_wanted(step)

    def finish_at(self, step: int, *, jump: bool, serve: bool = True) -> None:
        """End a block whose steps a framework has counted. Without `serve`, peers wait for the end of a later one."""
        self.serves = serve
        if jump:
            self._run.jump(step)
        self.final_step = step
        self.end()

    if TYPE_CHECKING:

        def __exit__(self, *_: Any) -> None: ...

    else:
        __exit__ = _WatchedExit()


def _warn_unless_it_travels(capture: Capture) -> None:
    try:
        manifest.draft(capture.published())
    except SyncError as error:
        logger.warning("no peer can join this run: %s", error)


class _Change(NamedTuple):
    """A tensor was found not to be as the last block left it."""

    name: str
    look_again_at: float


class LiveRun:
    """A live source that is served only as it was at the end of a block.

    A peer is given the end of the next block, where training waits for the copy. If no block comes soon, the state is
    copied as it lies, and that copy counts only if it matches the fingerprint from the end of the last one.
    """

    def __init__(self, parts: Parts, step: int) -> None:
        self.step = step
        self._parts = parts
        self._changes = self._jumps = 0
        self._lock = threading.Lock()
        self._servers = threading.Condition(self._lock)
        self._trainers: queue.SimpleQueue[None] = queue.SimpleQueue()  # wakes them
        self._outermost: Block | None = None
        self._unfinished: list[Block] = []  # the blocks that are running, and those that have left the state torn
        self._fingerprinter = Fingerprinter()
        self._capture: Capture | None = Capture(parts, step, self._fingerprinter)
        self._rewritten: set[int] = set()  # between the last block and this one
        self._stepped_at: float | None = None
        self._due_until = time.monotonic()
        self._change: _Change | None = None  # of `_capture`
        self._why_no_capture = _FAILED
        self._wanted: list[int | None] = []  # the step that each waiting server thread wants
        self._readers = 0
        manifest.draft(self._capture.published())  # so that the caller hears of a value that cannot travel
        self._checked_step: int | None = step  # an optimizer makes its state in its first step, so look again then

    # The training thread

    def block(
        self, activity: Activity, *, mends: bool = True, undone: Callable[[BaseException], bool] | None = None
    ) -> Block:
        """An exception leaves the state torn, unless it was `undone`. A pause mends only what a pause has torn."""
        return Block(self, activity, mends, undone)

    def jump(self, step: int) -> None:
        """Inside a block: the state has been replaced, so newcomers must not share a copy from before."""
        self._jumps += 1
        self.step = step

    @property
    def is_paused(self) -> bool:
        """Whether other weights than the trained ones may be in the model."""
        block = self._running()
        return block is not None and block.activity is not Activity.UPDATING

    def is_wanted(self, step: int) -> bool:
        with self._lock:
            return None in self._wanted or step in self._wanted

    def begin(self, block: Block) -> None:
        if (capture := self._capture) is not None:
            self._rewritten = capture.rewritten_buffers()
        while True:
            with self._lock:
                outer = self._running()
                if outer is not None and outer.thread == block.thread:
                    self._unfinished.append(block)
                    return
                if outer is None and not self._readers and not self._is_about_to_be_read():
                    self._capture, self._change, self._why_no_capture = None, None, _FAILED
                    self._outermost = block
                    break
            self._wait()
        self._unfinished.append(block)

    def end(self, block: Block, error: BaseException | None) -> None:
        accumulating = True in [part.is_accumulating() for part in self._parts.values()]
        if error is None and block.activity is Activity.UPDATING and not accumulating:
            self.step = self.step + 1 if block.final_step is None else block.final_step
            now = time.monotonic()
            self._stepped_at, self._due_until = now, now + 2 * (now - (self._stepped_at or now)) + _JITTER_S
        if error is None and block.mends:
            mended = {Activity.PAUSED} if block.activity is Activity.PAUSED else set(Activity)
            self._unfinished = [b for b in self._unfinished if b.is_running or b.activity not in mended]
        if error is None or (block.undone is not None and block.undone(error)):
            self._unfinished.remove(block)
        else:  # one of each kind is enough to remember
            self._unfinished = [b for b in self._unfinished if b.is_running or b.activity is not block.activity]
        if block is self._outermost:
            self._why_no_capture = (
                _FAILED if self._unfinished else "accumulating gradients" if accumulating else _STEPPING
            )
            is_whole = block.serves and not (self._unfinished or accumulating)
            capture = Capture(self._parts, self.step, self._fingerprinter, self._rewritten) if is_whole else None
            if capture is not None and self._checked_step not in (None, self.step):
                self._checked_step = None
                _warn_unless_it_travels(capture)
            self._offer(capture)

    def _offer(self, capture: Capture | None) -> None:
        """Whoever has waited for this moment gets it, however soon the next block would begin."""
        with self._lock:
            self._changes += 1
            self._capture, self._outermost = capture, None
            if capture is None or not self._wanted:
                return
        try:
            capture.is_guarded = True
            while True:
                with self._lock:
                    if not self._readers and {None, capture.step}.isdisjoint(self._wanted):
                        return
                    self._servers.notify_all()
                self._wait()
        finally:
            capture.is_guarded = False

    def _wait(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._trainers.get(timeout=POLL_S)

    def _running(self) -> Block | None:
        block = self._outermost
        return block if block is not None and block.is_running else None

    def _is_about_to_be_read(self) -> bool:
        """Whether a peer wants this very step, and can have it."""
        return self._capture is not None and self._capture.step in self._wanted and self._change is None

    # Server threads

    @property
    def position(self) -> Position:
        return Position(self.step, self._changes, self._jumps)

    def preview(self) -> object:
        capture = self._capture
        return None if capture is None else capture.published()

    @contextlib.contextmanager
    def hold_still(self, step: int | None, patience: Patience) -> Iterator[Still | None]:
        capture = self._wait_for(step, patience)
        if capture is None:
            yield None
            return
        try:
            self._check(capture)  # which spares a copy in vain
            yield Still(self.position, capture.published(), capture.streams, functools.partial(self._check, capture))
        finally:
            with self._lock:
                self._readers -= 1
                self._wake_trainers()

    def _wait_for(self, step: int | None, patience: Patience) -> Capture | None:
        """Counts the caller among the readers, unless that step is out of reach."""
        deadline = time.monotonic() + _SOON_S
        with self._lock:
            self._wanted.append(step)
            try:
                while (capture := self._ready_for(step, deadline)) is None:
                    if step is not None and self._is_out_of_reach(step, deadline):
                        return None
                    patience.waiting_for(self._obstacle(step))
                    patience.check()
                    self._servers.wait(POLL_S)
                if step is None and not capture.is_guarded:
                    self._stepped_at = None  # the run has been idle, and that says nothing of its pace
                self._readers += 1
                return capture
            finally:
                self._wanted.remove(step)
                self._wake_trainers()

    def _ready_for(self, step: int | None, deadline: float) -> Capture | None:
        capture, now = self._capture, time.monotonic()
        if capture is None or step not in (None, capture.step):
            return None
        if capture.is_guarded:
            return capture
        awaits_a_block = step is None and now < min(self._due_until, deadline)
        return None if awaits_a_block or (self._change is not None and now < self._change.look_again_at) else capture

    def _wake_trainers(self) -> None:
        if self._trainers.empty():
            self._trainers.put(None)

    def _is_out_of_reach(self, step: int, deadline: float) -> bool:
        now, block = time.monotonic(), self._running()
        is_due = now < self._due_until or (block is not None and block.activity is Activity.UPDATING)
        return step < self.step or (now > deadline and step > self.step + is_due)

    def _obstacle(self, step: int | None) -> str:
        if step is not None and step > self.step + 1:
            return f"yet to reach step {step}"
        if block := self._running():
            return block.activity.value
        if self._change is not None:
            name = self._change.name
            shown = name if len(name) <= _NAME_SHOWN else "..." + name[3 - _NAME_SHOWN :]
            return f"waiting for a block, as {shown} changed outside one"
        return self._why_no_capture if self._capture is None else _STEPPING

    def _check(self, capture: Capture, read: Callable[[Tensor], Tensor] | None = None) -> None:
        """Raises `Torn` unless the tensors, or the copies that `read` gives, are as the block left them."""
        if capture.is_guarded:
            return
        began = time.monotonic()
        name = capture.changed(read)
        pause = max(_LOOK_AGAIN_S, (time.monotonic() - began) / _LOOKING_SHARE)
        with self._lock:
            self._change = None if name is None else _Change(name, began + pause)
        if name is not None:
            raise Torn
