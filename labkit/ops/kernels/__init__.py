"""The Triton kernels of the operators and the convolution solvers.

Each file imports Triton, but for the two that choose a kernel's tile.
"""
