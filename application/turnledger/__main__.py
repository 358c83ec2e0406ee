import sys
from contextlib import suppress
from pathlib import Path

from turnledger.cli import main

if __name__ == "__main__":
    # Unlike the script, `python -m` puts the current folder first, where a stranger's project could
    # supply a module or an entry point.
    with suppress(OSError):  # The folder may have been deleted.
        if not sys.flags.safe_path and Path(sys.path[0]) == Path.cwd():
            del sys.path[0]
    main()
