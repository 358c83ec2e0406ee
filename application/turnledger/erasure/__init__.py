"""Erasure knows no feature: it blanks bodies, and follows `sources` to what was made from them."""
