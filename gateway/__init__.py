"""The OpenAI-compatible front of a fleet: HTTP and text, never torch."""
