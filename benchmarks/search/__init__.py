"""Search of a large store, beside a plain FTS5 table of the same texts."""
