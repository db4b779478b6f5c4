import functools

import pytest
import tiny

from alloclab.trials.imports import without_collection

with without_collection():
    import rig  # noqa: F401  (loads the device before anything imports torch)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """name -> (folder, transformers' model)"""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, tiny.save(name, folder)

    return save
