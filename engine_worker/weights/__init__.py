"""Where tensors come from, and how they are checked before use."""
