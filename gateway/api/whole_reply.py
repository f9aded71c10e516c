"""An unstreamed response. A large one is rendered on a thread, as fast as its client reads."""

from collections.abc import Awaitable, Iterator

from starlette.types import Scope, Send

from gateway.api.dialect import Reply
from gateway.dispatch.output import RequestOutput
from tidegate.runtime.connection import Connection, connection_of

# A reply with more logprobs than this is rendered on a thread.
INLINE_SCORES = 2000
_SCORES_PER_CHOICE = 8  # what rendering a choice costs, besides its tokens
_TOKENS_PER_SCORE = 64  # how many plain tokens cost as much as one logprob
_EXPERTS_PER_SCORE = 128  # and how many ids of routed experts do
_BATCH_BYTES = 1 << 20
_JSON = (b"content-type", b"application/json")


async def send_whole(
    output: RequestOutput, reply: Reply, scope: Scope, send: Send
) -> Awaitable[None] | None:
    """Send the reply of a request that has ended, if its body fits one batch.

    A longer one has no content-length, and is sent when the caller awaits what this returns.
    """
    connection = connection_of(scope)
    if rendering_cost(output) + reply.extra_values // _TOKENS_PER_SCORE < INLINE_SCORES:
        body = reply.whole(output.choices)
    else:
        pieces = reply.whole_in_pieces(output.choices)
        body = await output.render_on_thread(_next_batch, pieces) or b""
        if output.error:
            raise output.error
        if len(body) >= _BATCH_BYTES:
            return _send_in_batches(output, body, pieces, connection, send)
    headers = [_JSON, (b"content-length", b"%d" % len(body))]
    connection.cork()
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
    return None


def rendering_cost(output: RequestOutput) -> int:
    """In logprobs."""
    valid = output.valid
    scores_per_token = valid.score_limit.per_token if valid.score_limit else 0
    cost = valid.prompt_scores + output.mask_ids // _TOKENS_PER_SCORE
    if output.experts:
        cost += output.experts.ids // _EXPERTS_PER_SCORE
    for choice in output.choices:
        tokens = len(choice.tokens)
        prompt = len(valid.prompts[choice.prompt])  # which each choice may repeat
        cost += tokens * scores_per_token + (prompt + tokens) // _TOKENS_PER_SCORE
        cost += _SCORES_PER_CHOICE
    return cost


async def _send_in_batches(
    output: RequestOutput, batch: bytes, pieces: Iterator[bytes], connection: Connection, send: Send
) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [_JSON]})
    while batch and not connection.closed:
        # This waits while the client lags.
        await send({"type": "http.response.body", "body": batch, "more_body": True})
        batch = await output.render_on_thread(_next_batch, pieces) or b""
    if output.error:
        connection.drop()  # the status has gone out, so only a broken body can tell the client
    else:
        await send({"type": "http.response.body"})


def _next_batch(pieces: Iterator[bytes]) -> bytes:
    """Empty at the end of the body."""
    batch = bytearray()
    for piece in pieces:
        batch += piece
        if len(batch) >= _BATCH_BYTES:
            break
    return bytes(batch)
