"""Where tensors come from, besides a checkpoint's files."""
