"""hivemind's optimizer and averagers, with p2psync carrying their state and their averaging rounds."""

from p2psync.hivemind._compatibility import checked_hivemind as _checked_hivemind

with _checked_hivemind():
    from p2psync.hivemind._averager import DecentralizedAverager
    from p2psync.hivemind._install import install
    from p2psync.hivemind._optimizer import Optimizer
    from p2psync.hivemind._state_averager import TrainingStateAverager

__all__ = ["DecentralizedAverager", "Optimizer", "TrainingStateAverager", "install"]
