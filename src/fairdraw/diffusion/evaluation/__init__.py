"""Whether a model is any good: likelihoods, the quality of samples, and copying."""
