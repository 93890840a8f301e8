"""Network definitions and their fast CPU kernels."""
