"""What an operator does to a whole store: verify, rebuild, erase, copy and export."""
