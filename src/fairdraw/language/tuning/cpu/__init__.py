"""Tuning the Llama family on a CPU: PyTorch's matrix products, and fused kernels for all else.

The kernels take contiguous arrays of float32, or of bfloat16 held as uint16, and compute in
float32. Rows are multiples of `simd.LANES` long.
"""
