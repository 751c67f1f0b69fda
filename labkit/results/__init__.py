"""Recorded results. The files here define a row, a case and their environment for the sub-folders.

Use them through `labkit.Store` and `labkit.compare`.
"""
