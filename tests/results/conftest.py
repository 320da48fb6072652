import pytest
from matplotlib import pyplot


@pytest.fixture(autouse=True)
def no_open_figures():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")
