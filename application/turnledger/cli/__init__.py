"""The command line. It uses the public API and holds no rules."""

from turnledger.cli.app import main

__all__ = ["main"]
