"""Diffusion models: train them, calibrate a solver to them, and sample from them."""
