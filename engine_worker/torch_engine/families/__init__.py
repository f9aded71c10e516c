"""The arithmetic of each family of models."""
