"""Runs a suite's cases on a Ray cluster, with a worker for each device."""
