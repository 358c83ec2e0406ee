"""The views that search reads, and how their candidates are ranked."""
