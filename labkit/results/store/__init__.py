"""`labkit.Store`: its SQLite file, its runs and pins, merging and export."""
