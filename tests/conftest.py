import pytest

from alloclab.devices import discover


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not discover.real_gpus():
            item.add_marker(pytest.mark.skip(reason="needs a real CUDA card"))
