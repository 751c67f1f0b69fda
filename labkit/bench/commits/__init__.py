"""Measures a suite at other commits, each in a temporary checkout and a process of its own."""
