"""The command line. It uses the public API and holds no rules."""

import gc


def main() -> None:
    """The process's entry point."""
    # Imports make many objects that live until exit. The collector would go over them again and
    # again while they load, and once more at exit.
    gc.disable()
    from turnledger.cli.app import run

    gc.freeze()
    gc.set_threshold(20_000)  # The command has imports of its own still to come.
    gc.enable()
    try:
        run()
    finally:
        gc.freeze()
