"""The SQLite store of records. Internal: its stable faces are `kgen cache` and the format in docs/cache.md."""
