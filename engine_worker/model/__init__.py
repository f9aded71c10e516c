"""The Llama-family model and its sampler."""
