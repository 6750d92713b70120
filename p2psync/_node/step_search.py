"""Finding a step that all ranks of a moving run can still give. No I/O and no clock."""

from __future__ import annotations

from p2psync._errors import NoStateError

_ATTEMPTS = 10
# Each failed attempt watches the run's pace for this much longer, and so aims further ahead.
_WATCH_S = 0.1


class StepSearch:
    """Look at the foremost rank twice, `pause` seconds apart. Ask for the step that `aim` gives, until one is had."""

    def __init__(self) -> None:
        self._misses = 0

    @property
    def pause(self) -> float:
        return self._misses * _WATCH_S

    def aim(self, before: int, now: int) -> int:
        """A run that seems to stand still may be idle, or inside one long block that ends with the next step."""
        return now + 2 * max(now - before, 0) + self._misses % 2

    def missed(self, error: NoStateError) -> None:
        """Raises when it is time to give up."""
        self._misses += 1
        if self._misses == _ATTEMPTS:
            raise NoStateError(
                f"the peer's ranks offered no common step in {_ATTEMPTS} attempts. Check that the tickets are of one "
                f"run, whose ranks count steps alike. The last attempt: {error}"
            ) from None
