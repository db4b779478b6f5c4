"""Python runs this as it starts, in every process of a user's job: this folder leads the job's PYTHONPATH.

It loads the probe by its path, or under `alloclab exec` only the allocator. So the job's Python needs nothing
installed, and sees none of alloclab's dependencies.
"""

import os
import sys

_HERE = os.path.dirname(__file__)


class _ByPath:
    """Comes before the finder of an editable install, since the job's environment may hold another alloclab."""

    @staticmethod
    def find_spec(name, path=None, target=None):  # noqa: ANN001, ANN205 - any Python must be able to read this file
        return PathFinder.find_spec(name, path) if name.startswith("alloclab.") else None


def _follow_this_process():  # noqa: ANN202
    if "alloclab" not in sys.modules:
        package = sys.modules["alloclab"] = type(sys)("alloclab")
        package.__path__ = [os.path.dirname(os.path.dirname(_HERE))]
        package.__spec__, package.__file__ = ModuleSpec("alloclab", None, is_package=True), None
        sys.meta_path.insert(0, _ByPath)
    is_exec = "ALLOCLAB_EXEC" in os.environ and "ALLOCLAB_TRIAL_FOLDER" not in os.environ
    module = "alloclab.allocators.in_job" if is_exec else "alloclab.probe.at_startup"
    __import__(module, fromlist=["wait_for_torch"]).wait_for_torch()


def _run_the_hidden_one():  # noqa: ANN202
    """The user or the system may have a module of this name."""
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != _HERE])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if sys.version_info >= (3, 5):  # noqa: UP036
    from importlib.machinery import ModuleSpec, PathFinder
    from importlib.util import module_from_spec

    _run_the_hidden_one()
if sys.version_info >= (3, 10):  # noqa: UP036 - an older one finds no card, and the trial says so
    _follow_this_process()
elif "ALLOCLAB_EXEC" in os.environ:
    sys.stderr.write("alloclab: this Python is older than 3.10, so it runs without the allocator\n")
