"""Measurements beyond one table of times: scorecards, allocation replays and timer steadiness."""
