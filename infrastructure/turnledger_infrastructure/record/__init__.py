"""How events become hash-chained bytes, and the one reader that turns them back."""
