"""The Triton kernels of the operators and the convolution solvers. Each file imports Triton."""
