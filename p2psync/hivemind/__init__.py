"""hivemind's optimizer and averagers, with p2psync carrying their state and their averaging rounds."""

from p2psync.hivemind._compatibility import check_hivemind as _check_hivemind

_check_hivemind()  # first, so that what is wrong is said in plain words and not by a failing import

from p2psync.hivemind._averager import DecentralizedAverager  # noqa: E402
from p2psync.hivemind._install import install  # noqa: E402
from p2psync.hivemind._optimizer import Optimizer  # noqa: E402
from p2psync.hivemind._state_averager import TrainingStateAverager  # noqa: E402

__all__ = ["DecentralizedAverager", "Optimizer", "TrainingStateAverager", "install"]
