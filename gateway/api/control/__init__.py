"""Pauses, aborts and updates: one service, and a thin route table per family of trainers."""
