import subprocess
import sys

from alloclab.probe.torch_import import on_import


def test_every_name_of_torch_exists_and_a_missing_one_is_refused():
    program = (
        "import torch\nfrom alloclab.devices.torch_names import FEATURES, require\n"
        "for feature in FEATURES: require(feature, loaded_only=False)\nprint('all there')\n"
        "del torch._C._cuda_resetPeakMemoryStats\nrequire('measuring')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "all there\n", done.stderr
    assert "lacks torch._C._cuda_resetPeakMemoryStats" in done.stderr


def test_two_hooks_on_one_import_both_run_and_the_module_is_whole(tmp_path, monkeypatch):
    (tmp_path / "hooked_twice.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for _ in range(2):
        on_import("hooked_twice", after=lambda: seen.append(sys.modules["hooked_twice"].value))
    __import__("hooked_twice")
    assert seen == [7, 7]
