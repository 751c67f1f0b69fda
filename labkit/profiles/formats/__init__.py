"""Profiles in files and in a store: traces, speedscope and folded stacks."""
