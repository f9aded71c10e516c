"""A request's images, from their URLs to their places in its prompt.

Parsing a body does no I/O, but an image may have to be fetched, and only a worker's processor knows
which tokens it becomes. So a parse that lacks either raises `ImagesWanted`, and is run again with
what has been `Found`. Each process remembers the workers' answers, so most bodies are parsed once.
"""
