"""A trace event by event: reading and writing it, its timeline, and its memory over time."""
