"""Runs a benchmark's command beside a throwaway server, unless it has been given one."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress

from support.postgres import NotInstalled, PostgresServer

VARIABLE = "TURNLEDGER_BENCH_POSTGRES"

if __name__ == "__main__":
    with ExitStack() as stack:
        if not os.environ.get(VARIABLE):
            with suppress(NotInstalled):  # The benchmark says which rows it then skips.
                server = PostgresServer(fsync="on", shared_buffers="128MB")
                os.environ[VARIABLE] = stack.enter_context(server).url
        sys.exit(subprocess.call(sys.argv[1:]))
