"""Spreads work over a Ray cluster, with a worker for each device: any tasks, or a suite's cases."""
