"""Generative models you can check."""
