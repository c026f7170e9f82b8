from tests.checkpoint.conftest import tied_model  # noqa: F401 - a fixture
