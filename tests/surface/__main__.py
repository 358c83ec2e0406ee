"""Records additions to the public surface, and refreshes the signatures in docs/api.md."""

import sys

from . import product, record, reference

surface, before = product.surface(), record.read()
if breaks := record.update(surface):
    sys.exit("\n".join([*breaks, "The public surface only grows, so nothing was recorded."]))
page = reference.PAGE.read_text("utf-8")
reference.PAGE.write_text(reference.refreshed(page, surface), "utf-8")
print(*record.unrecorded(before, surface) or ["Nothing is new."], sep="\n")
