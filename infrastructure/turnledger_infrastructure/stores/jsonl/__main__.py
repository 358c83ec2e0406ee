"""Rebuilds an order file, which has to be possible while the store refuses to open."""

import sys
from argparse import ArgumentParser

from turnledger_domain.errors import LedgerError
from turnledger_infrastructure.stores.jsonl import rebuild_order

parser = ArgumentParser(prog=f"python -m {__package__}")
parser.add_argument("command", choices=["rebuild-order"])
parser.add_argument("folder")
try:
    print(f"The order file now lists {rebuild_order(parser.parse_args().folder)} positions.")
except LedgerError as error:
    sys.exit(str(error))
