"""What a gateway and a worker say to each other.

The gateway first fetches the worker's `GET /model` and `GET /tokenizer` (model.py). It then opens
a link with `POST /links/{id}`, in which each checks the other's version (wire.py). The response
never ends, and carries the worker's messages (messages.py). The gateway's commands go the other
way in calls (commands.py), which are the lines of one endless request, `POST /links/{id}/upload`.
"""
