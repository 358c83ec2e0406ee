"""What the import contracts in pyproject.toml cannot say."""

import ast
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())


def test_no_module_is_in_an_import_circle():
    linter = SETTINGS["tool"]["importlinter"]
    graph = grimp.build_graph(*linter["root_packages"], cache_dir=None)
    exceptions = [line for each in linter["contracts"] for line in each.get("ignored_imports", [])]
    assert len(exceptions) == 2
    for importer, imported in (line.split(" -> ") for line in exceptions):
        graph.remove_import(importer=importer, imported=imported)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 250  # It raises at a circle.


def shadowed_in(kind):
    """The names in a class's annotations that the class itself binds, to a method or a value."""
    bound, annotations = set(), []
    for member in kind.body:
        if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
            bound.add(member.name)
            arguments = (each for each in ast.walk(member.args) if isinstance(each, ast.arg))
            annotations += [member.returns, *(each.annotation for each in arguments)]
        elif isinstance(member, ast.AnnAssign):
            bound.update([member.target.id] if member.value else [])
            annotations.append(member.annotation)
        elif isinstance(member, ast.Assign):
            bound.update(each.id for each in member.targets if isinstance(each, ast.Name))
    nodes = (node for each in filter(None, annotations) for node in ast.walk(each))
    return bound & {node.id for node in nodes if isinstance(node, ast.Name)}


@pytest.mark.long
def test_no_member_of_a_class_hides_an_import_from_its_annotations():
    """From Python 3.14 they are evaluated late, when even a member that follows is in scope."""
    packages = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    hidden = [
        (file.name, node.name, names)
        for package in packages
        for file in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.ClassDef) and (names := shadowed_in(node))
    ]
    assert hidden == []
