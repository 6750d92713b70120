from tests.staging.fixtures import cuda, fake_driver, real_gpu  # noqa: F401
