"""The tensor pool, the static planner, pinned memory, and allocation traces."""
