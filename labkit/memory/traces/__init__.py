"""Allocation traces: readers for their file formats, and playing one against an allocator."""
