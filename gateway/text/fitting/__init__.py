"""Fits any conversation to any chat template, so that all of it is in the prompt."""
