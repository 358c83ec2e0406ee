"""`turnledger demo`: a crash, its recovery and an audit, with no key."""
