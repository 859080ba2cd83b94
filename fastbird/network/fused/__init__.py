"""Triton kernels that run ReXNet, EfficientNet and the mel with fewer passes over memory.

Activations are [N, H, W, C] and contiguous, with C a multiple of 8. Sums and batch norm's factors are in fp32.
"""
