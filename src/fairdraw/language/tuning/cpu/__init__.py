"""Tuning the Llama family on a CPU: PyTorch's matrix products, and fused kernels for all else.

The kernels take contiguous arrays of float32, or of bfloat16 held as uint16, and compute in
float32. The number of tokens and the length of their rows are multiples of `simd.LANES`.
"""
