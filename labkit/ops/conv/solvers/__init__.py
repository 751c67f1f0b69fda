"""One file for each way to convolve."""
