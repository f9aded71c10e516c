"""A sidecar that makes a running vLLM server a fleet's member. It imports no vLLM and no torch."""
