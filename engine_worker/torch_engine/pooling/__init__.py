"""Models that embed or classify, on transformers' code."""
