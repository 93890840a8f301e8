"""Triton kernels for U-Nets on an NVIDIA GPU, on N × pixels × C arrays of any type of float.

cuDNN convolves such arrays fastest, and PyTorch's own normalisation copies them to another layout
and back. These passes over memory would cost more than the convolutions.
"""
