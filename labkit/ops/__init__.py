"""Operators on channels-last tensors, each with a PyTorch and a Triton path. Private."""
