"""The one way to wrap a function, and what becomes of a job when that fails."""

import importlib
import inspect
import subprocess
import sys
from contextlib import ExitStack

import pytest
from command_line import ROOT

from alloclab.devices.on_import import on_import
from alloclab.devices.patching import LibraryLacks, callers_frame, wrap
from alloclab.probe.integrations import INTEGRATIONS

LIBRARY = """
__version__ = "1.2"

def scale(x, by=2):
    return x * by

class Maker:
    @classmethod
    def make(cls, size=1):
        return cls.__name__, size
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the module `some_library`, which is not imported yet."""
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "some_library.py").write_text
    sys.modules.pop("some_library", None)


def test_a_wrapper_gets_the_original_and_its_caller_until_it_is_undone(write):
    write(LIBRARY)
    library = importlib.import_module("some_library")
    with ExitStack() as stack:

        @wrap("some_library:scale", until=stack)
        def add_one(scale, *args, **kwargs):
            return scale(*args, **kwargs) + 1, callers_frame().f_globals["__name__"]

        assert library.scale(3, by=4) == (13, __name__)
        assert list(inspect.signature(library.scale).parameters) == ["x", "by"]
    assert library.scale(3) == 6


def test_arguments_are_changed_by_name_and_a_class_method_stays_one(write):
    write(LIBRARY)

    @wrap("some_library:Maker.make", by_name=["size"], lazily=True)
    def double(make, arguments):
        arguments["size"] *= 2
        return make()

    assert "some_library" not in sys.modules

    class Own(importlib.import_module("some_library").Maker):
        pass

    assert [Own.make(), Own.make(3), Own.make(size=4)] == [("Own", 2), ("Own", 6), ("Own", 8)]


def test_a_keyword_that_only_a_decorator_takes_reaches_it(write):
    write(LIBRARY + "import functools\nlenient = functools.wraps(scale)(lambda *args, old: (scale(*args), old))")
    wrap("some_library:lenient", by_name=["by"])(lambda call, _: call())
    assert sys.modules["some_library"].lenient(3, old="kept") == (6, "kept")


@pytest.mark.parametrize(("name", "needs"), [("shift", None), ("scale", ["factor"]), ("Taker.make", None)])
def test_what_a_release_lacks_is_named(write, name, needs):
    write(LIBRARY)
    with pytest.raises(LibraryLacks, match=f"some_library 1.2 lacks some_library.{name}"):
        wrap(f"some_library:{name}", by_name=needs)(print)


def test_two_hooks_on_one_import_both_run_and_the_module_is_whole(write):
    write("value = 7")
    seen = []
    for _ in range(2):
        on_import("some_library", after=lambda: seen.append(sys.modules["some_library"].value))
    importlib.import_module("some_library")
    assert seen == [7, 7]


def test_hooks_that_come_halfway_through_an_import_all_wait_for_its_end(write):
    write("""
from alloclab.devices.on_import import on_import
seen = []
on_import(__name__, lambda: seen.append(("first", value)))
on_import(__name__, lambda: seen.append(("second", value)))
value = 7
""")
    assert importlib.import_module("some_library").seen == [("first", 7), ("second", 7)]


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("safetensors/torch.py", "safetensors 9.9 lacks safetensors.torch.save_file"),
        ("transformers/modeling_utils.py", "could not adapt transformers.modeling_utils"),
    ],
)
def test_a_job_cannot_swallow_a_failure_to_adapt_its_library(job, tmp_path, module, words):
    (path := tmp_path / module).parent.mkdir()
    path.touch()
    (path.parent / "__init__.py").write_text("__version__ = '9.9'")
    name = module.removesuffix(".py").replace("/", ".")
    result = job(f"import torch\ntry:\n    import {name}\nexcept Exception:\n    pass\ntorch.ones(9, device='cuda')")
    assert result["status"] == "unsupported" and words in result["reason"], result


def test_every_name_of_torch_that_waits_for_an_import_exists(job):
    result = job("""
import importlib, sys, torch
from alloclab.devices import torch_names
waiting = [hook.name for hook in sys.meta_path if hasattr(hook, "afters") and torch_names.is_torchs(hook.name)]
assert len(waiting) > 15
for name in waiting:
    if "_composable" not in name:  # where torch 2.5 has FSDP
        importlib.import_module(name)
assert all(map(torch_names.exists, torch_names.READ))
torch_names.require(torch_names.COMPILING)
torch_names.require(torch_names.RANKS)
torch.ones(9, device="cuda")
""")
    assert result["status"] == "ok", result["reason"]


def test_torch_is_refused_for_a_missing_name_only_once_its_feature_is_used():
    program = """
import torch
from alloclab.devices.patching import patch
from alloclab.devices.torch_names import MEASURING, RANKS, require
del torch.distributed.TCPStore, torch._C._cuda_resetPeakMemoryStats, torch._C._accelerator_emptyCache
patch("torch.distributed:TCPStore", None)
patch("torch._C:_accelerator_emptyCache", None)
require(MEASURING)
for call in (lambda: require(RANKS), lambda: patch("torch._C:_cuda_resetPeakMemoryStats", None)):
    try:
        call()
    except RuntimeError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "lacks torch.distributed.TCPStore, which alloclab needs for distributed jobs" in done.stdout, done.stderr
    assert "lacks torch._C._cuda_resetPeakMemoryStats, which alloclab needs for measuring" in done.stdout


def test_every_file_of_an_integration_is_installed():
    files = {path.stem for path in (ROOT / "probe/integrations").glob("*.py")} - {"__init__", "parts"}
    assert files == {each.name for each in INTEGRATIONS}


def test_the_parent_reads_integrations_and_levers_without_torch():
    program = """
import re, sys
from alloclab.probe.integrations import INTEGRATIONS
from alloclab.probe.levers import LEVERS
for each in INTEGRATIONS:
    assert each.summary.endswith(".") and each.releases, each
    assert all(re.fullmatch(r"[\\w-]+ [\\d.]+", release) for release in each.releases), each
assert all(lever.summary and lever.edit({"trainer": True})[1] for lever in LEVERS.values())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
