"""Work that spans sessions. It is built on the public API alone, as a team's own aggregate is.

`Ledger` imports this package, so names from `turnledger` itself are looked up when they are used.
"""
