"""Suites of cases × variants, and the runner that checks, times and records them.

Use it through `labkit.Suite`.
"""
