"""Pauses, aborts and weight updates: one service, and a route table per family of trainers."""
