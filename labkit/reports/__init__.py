"""Notebooks as offline pages. Use it through `labkit report` and `labkit schedule`."""
