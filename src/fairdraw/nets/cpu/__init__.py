"""Float32 CPU kernels for U-Nets, forward and backward, on N×H×W×C arrays.

Channel counts are multiples of `simd.LANES`. No forward sum crosses images, so an image's result
does not depend on its batch.
"""
