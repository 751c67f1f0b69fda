"""The tensor pool, the static planner, and allocation traces."""
