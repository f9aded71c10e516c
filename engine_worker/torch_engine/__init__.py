"""The real engine: our own model, kernels and sampler on torch."""
