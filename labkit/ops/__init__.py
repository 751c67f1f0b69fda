"""Operators on channels-last tensors. Each has a PyTorch path, and most have a Triton kernel."""
