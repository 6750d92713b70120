from tests.lab.conftest import lab, lab_is_available  # noqa: F401
