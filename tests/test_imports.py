"""What the import contracts in pyproject.toml cannot say."""

import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

SETTINGS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())


def test_no_module_is_in_an_import_circle():
    linter = SETTINGS["tool"]["importlinter"]
    graph = grimp.build_graph(*linter["root_packages"], cache_dir=None)
    exceptions = [line for each in linter["contracts"] for line in each.get("ignored_imports", [])]
    assert len(exceptions) == 2
    for importer, imported in (line.split(" -> ") for line in exceptions):
        graph.remove_import(importer=importer, imported=imported)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 250  # It raises at a circle.
