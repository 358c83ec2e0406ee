"""The embedded default store, and views in a SQLite file."""
