"""The child process that stands in a trainer's group for a worker.

A sender that dies can block a receiver for good, and one that sends too much aborts it. Neither may
cost a worker. So a child receives the tensors, checks them and writes them into the engine's
buffers, and the worker kills it when that suits. `process.py` is the worker's side.
"""
