"""Getting a valid request onto a worker, keeping it on one, and taking in its tokens."""
