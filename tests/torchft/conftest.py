from tests.lab.conftest import lab, lab_is_available  # noqa: F401
from tests.staging.fixtures import real_gpu  # noqa: F401
