"""Timing on a CUDA or ROCm device: its probe, streams, kernels, clock and sensors."""
