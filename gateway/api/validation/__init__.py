"""From a body's bytes to a valid request: what the dialects share of that. No I/O."""
