from tests.generate.conftest import device  # noqa: F401
