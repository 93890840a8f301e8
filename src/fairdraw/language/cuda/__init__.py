"""The Llama family on an NVIDIA GPU: weights at their stored width, and float32 arithmetic.

Tensor cores multiply 16-bit numbers exactly, and sum in float32. So each float32 input of a matrix
is split into three 16-bit terms, which pass as three rows. Decoding waits for the weights to be
fetched, and hardly notices. Triton kernels do all that lies between two matrices.
"""
