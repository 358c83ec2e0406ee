"""The same faults, put to Turnledger and to the stores that it replaces."""
