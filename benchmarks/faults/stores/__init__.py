"""Each store under comparison, driven as its own users drive it."""
