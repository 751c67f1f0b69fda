"""Resizing, and its exact transpose. Use it through `labkit.interpolate`."""
