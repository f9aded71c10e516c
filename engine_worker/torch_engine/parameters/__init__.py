"""The model's tensors in memory, and how staged ones replace them."""
