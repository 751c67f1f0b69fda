"""Widgets, tables and figures. Use them through `labkit.Lab`."""
