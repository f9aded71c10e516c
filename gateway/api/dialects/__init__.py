"""The inference routes. To add one, write a `Dialect` and list it here.

Replies share one of two frames: choices_reply.py has a list of choices, and items_reply.py has one
answer as a list of items.
"""

from gateway.api.dialects import chat, completions, generate, messages, responses, sglang, skyrl

DIALECTS = (
    chat.DIALECT,
    completions.DIALECT,
    responses.DIALECT,
    messages.DIALECT,
    generate.DIALECT,
    sglang.DIALECT,
    skyrl.DIALECT,
)
