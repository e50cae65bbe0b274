import pytest


@pytest.fixture(autouse=True)
def _tidy(plugins):
    pass
