"""A sidecar that makes a running vLLM server a member of the fleet. It imports neither vLLM nor torch."""
