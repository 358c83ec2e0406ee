import ast
import importlib
import sys
from pathlib import Path

import pytest

import turnledger
from turnledger import extend, testing

FOLDER = Path(turnledger.__file__).parent / "integrations"
SHARED_WITH_THE_IMPORTER = "turnledger_infrastructure.formats.openai_agents"


@pytest.mark.parametrize(
    "files",
    ["eventsourcing/*.py", "langgraph/*.py", "openai_agents/*.py", "pydantic_ai/*.py", "*.py"],
)
def test_an_adapter_is_built_on_public_names_alone(files):
    public = {"turnledger": turnledger.__all__, "turnledger.extend": extend.__all__}
    public["turnledger.testing"] = testing.__all__
    nodes = [node for file in FOLDER.glob(files) for node in ast.walk(ast.parse(file.read_bytes()))]
    for node in nodes:
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("turnledger") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and ".integrations" not in node.module:
            assert "._" not in node.module
            if node.module.startswith("turnledger") and node.module != SHARED_WITH_THE_IMPORTER:
                assert {alias.name for alias in node.names} <= set(public[node.module])
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    private = {a.attr for a in attributes if a.attr.startswith("_") and not a.attr.endswith("__")}
    # The SDK's runner learns of a limit under a wrapper in no other way.
    assert private <= {"_replace", "_take_history_window", *own}


@pytest.mark.parametrize(
    ("package", "name", "needs"),
    [
        ("langgraph", "LedgerSaver", "langgraph.checkpoint.base"),
        ("openai_agents", "LedgerSession", "agents"),
        ("pydantic_ai", "LedgerCapability", "pydantic_ai.conversation_store"),
    ],
)
def test_a_missing_framework_is_answered_with_its_extra(monkeypatch, package, name, needs):
    monkeypatch.setitem(sys.modules, needs, None)
    spec = importlib.util.find_spec(f"turnledger.integrations.{package}")
    module, extra = importlib.util.module_from_spec(spec), package.replace("_", "-")
    with pytest.raises(ImportError, match=rf"pip install 'turnledger\[{extra}\]'"):
        spec.loader.exec_module(module)
        getattr(module, name)
