"""The inference routes. To add one, write a `Dialect` and list it here.

Replies share one of three frames: choices_reply.py has a list of choices, items_reply.py has one
answer as a list of items, and vectors_reply.py has an embedding or a score for each input.
"""

from gateway.api.dialects import (
    chat,
    classify,
    completions,
    embeddings,
    generate,
    messages,
    responses,
    scores,
    sglang,
    skyrl,
)

DIALECTS = (
    chat.DIALECT,
    completions.DIALECT,
    responses.DIALECT,
    messages.DIALECT,
    generate.DIALECT,
    sglang.DIALECT,
    skyrl.DIALECT,
    embeddings.DIALECT,
    classify.DIALECT,
    *scores.DIALECTS,
)
