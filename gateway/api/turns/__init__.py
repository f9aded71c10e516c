"""Inference under an episode: its routes, one call from start to record, and the held stream."""
