"""Recorded results. Use them through `labkit.Store` and `labkit.compare`."""
