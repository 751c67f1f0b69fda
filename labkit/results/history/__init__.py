"""Each case's times over many runs, and the points at which they changed."""
