"""The timer and its clocks. Use it through `labkit.measure`."""
