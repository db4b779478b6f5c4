import graphlib

import grimp

FOLDERS = ("allocators", "devices", "experiments", "probe", "runtime", "traces", "trials")


def test_no_module_imports_itself_by_any_route():
    """`make lint` checks the direction of imports between folders, and this checks those between modules."""
    packages = (f"alloclab.{name}" for name in FOLDERS)
    graph = grimp.build_graph(*packages, exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert any(imports.values())
    graphlib.TopologicalSorter(imports).prepare()
