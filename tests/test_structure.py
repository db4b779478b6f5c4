"""What keeps the code honest as it grows: typed results, declared patches of torch, and one composition."""

import ast
import graphlib
import re
import subprocess
import sys
import typing
from pathlib import Path

import grimp
import pytest
from command_line import ROOT

from alloclab.experiments.config.compose import compose_all, defaults
from alloclab.experiments.config.resolve import resolve
from alloclab.probe.torch_import import on_import
from alloclab.traces.oom_record import OomRecord
from alloclab.trials.errors import BadInput
from alloclab.trials.records.result import Result
from alloclab.trials.records.spec import read_spec

FOLDERS = ("allocators", "devices", "experiments", "probe", "runtime", "traces", "trials")
SOURCES = [path for name in FOLDERS if name != "runtime" for path in (ROOT / name).rglob("*.py")]


@pytest.mark.slow
def test_the_type_checker_catches_a_misspelt_field(tmp_path):
    program = ROOT / "trials/_misspelt.py"
    program.write_text(
        "from .records.result import Result\n\n"
        "def f(result: Result) -> int:\n"
        "    result.update({'peak_resrved_bytes': 1})\n"
        "    return result['peak_liv_bytes'] + result['oom']['requsted_bytes'] + result['cap_bytes']\n"
    )
    try:
        checker = Path(sys.executable).with_name("pyright")
        said = subprocess.run([checker, program], cwd=ROOT, capture_output=True, text=True).stdout
    finally:
        program.unlink()
    assert all(name in said for name in ("peak_resrved_bytes", "peak_liv_bytes", "requsted_bytes"))
    assert '"cap_bytes" is not' not in said


def asked_fields(tree, record):
    """The keys in `record.get("key")` and `"key" in record`, which the type checker lets pass."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(owner, "get"), [ast.Constant(str(key)), *_]):
                pass
            case ast.Compare(ast.Constant(str(key)), [ast.In() | ast.NotIn()], [owner]):
                pass
            case _:
                continue
        if ast.unparse(owner).rpartition(".")[2] == record:
            yield key


@pytest.mark.parametrize(("name", "record"), [("result", Result), ("oom", OomRecord)])
def test_every_field_that_is_asked_for_exists(name, record):
    asked = {key for path in SOURCES for key in asked_fields(ast.parse(path.read_text()), name)}
    assert len(asked) > 3
    assert asked <= set(typing.get_type_hints(record))


def test_torch_is_patched_only_through_the_table():
    assigns = re.compile(r"^\s*(torch\.[\w.]+|native\.\w+) = |(setattr|replaced)\(torch", re.MULTILINE)
    public_switch = "torch.backends."
    found = [(path.name, match[0]) for path in SOURCES for match in assigns.finditer(path.read_text())]
    assert not [each for each in found if public_switch not in each[1]]


def test_every_name_of_torch_exists_and_a_missing_one_is_refused():
    program = (
        "import torch\nfrom alloclab.devices.torch_names import FEATURES, require\n"
        "for feature in FEATURES: require(feature, loaded_only=False)\nprint('all there')\n"
        "del torch._C._cuda_resetPeakMemoryStats\nrequire('measuring')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "all there\n", done.stderr
    assert "lacks torch._C._cuda_resetPeakMemoryStats" in done.stderr


@pytest.mark.parametrize(
    "changes",
    [{}, {"runtime": "streaming", "chunk": 128, "runtime.offload_weights": True}, {"model": "smollm2_135m"}],
)
def test_a_derived_config_is_the_one_that_hydra_composes(tmp_path, monkeypatch, changes):
    monkeypatch.chdir(tmp_path)
    derived = defaults(tmp_path).changed(changes)
    (composed,) = compose_all(derived.overrides)
    assert (derived.config, derived.choices, derived.given) == (composed.config, composed.choices, composed.given)


def test_resolving_leaves_its_input_as_it_was(tmp_path):
    (tmp_path / "job.py").write_text("")
    changes = {"device": "rtx3090", "workload": "script", "workload.path": str(tmp_path / "job.py")}
    composed = defaults(tmp_path).changed(changes)
    spec = resolve(composed)
    assert spec.budget_bytes == spec.device.total_bytes
    assert composed == defaults(tmp_path).changed(changes)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda text: text[:50], "spec.json"),
        (lambda text: text.replace('"sms": 82', '"sms": "many"'), "device.sms"),
        (lambda text: text.replace('"as_recorded": false', '"as_recorded": 7'), "as_recorded"),
    ],
)
def test_a_damaged_spec_is_refused_with_the_fields_name(tmp_path, damage, named):
    (tmp_path / "spec.json").write_text(damage((ROOT / "tests/stored/specs/snapshot.json").read_text()))
    with pytest.raises(BadInput, match=named):
        read_spec(tmp_path)


def test_two_hooks_on_one_import_both_run_and_the_module_is_whole(tmp_path, monkeypatch):
    (tmp_path / "hooked_twice.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for _ in range(2):
        on_import("hooked_twice", after=lambda: seen.append(sys.modules["hooked_twice"].value))
    __import__("hooked_twice")
    assert seen == [7, 7]


def test_no_module_imports_itself_by_any_route():
    """`make lint` checks the direction of imports between folders, and this checks those between modules."""
    graph = grimp.build_graph(*(f"alloclab.{name}" for name in FOLDERS), cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "alloclab.trials.records.spec" in imports["alloclab.trials.stages.measure"]
    graphlib.TopologicalSorter(imports).prepare()
