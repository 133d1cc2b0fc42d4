from tests.unit.storage.conftest import paths, root  # noqa: F401
