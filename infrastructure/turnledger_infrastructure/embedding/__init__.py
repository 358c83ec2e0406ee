"""Embedders. What they need is imported only when one is made."""

from importlib import import_module

from turnledger_domain.errors import MissingExtra


def require_semantic_extra(*modules: str) -> None:
    for module in modules:
        try:
            import_module(module)
        except ImportError:
            raise MissingExtra(f"Semantic search needs {module}", extra="semantic") from None
