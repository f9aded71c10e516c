"""The reply of /inference/v1/generate: token ids in, token ids out."""

from typing import Any

from gateway.api.reply import Json, Reply
from gateway.dispatch.choice import Choice
from tidegate.protocol.sampling import Score


class GenerateReply(Reply):
    job = "generate"
    id_prefix = "gen-"

    def envelope(self, version: str, streaming: bool) -> Json:
        return {"request_id": self.id}

    def about_prompt(self, choice: Choice) -> Json:
        return (
            {}
            if self.options.prompt_logprobs is None
            else {"prompt_logprobs": self.prompt_logprobs(choice)}
        )

    def render(self, choice: Choice, text: Any, start: int, first: bool) -> Json:
        tokens, logprobs = choice.tokens[start:], None
        if self.plan.sampling.logprobs is not None:
            logprobs = {"content": list(map(_scored, tokens, choice.scores[start:]))}
        return {
            "index": choice.index,
            "token_ids": tokens,
            "logprobs": logprobs,
            "finish_reason": choice.finish,
            "stop_reason": None,
        }


def _scored(token: int, score: Score) -> Json:
    logprob, rank, top = score
    rivals = [
        {"token_id": id, "logprob": value, "rank": place}
        for place, (id, value) in enumerate(top, 1)
    ]
    return {"token_id": token, "logprob": logprob, "rank": rank, "top_logprobs": rivals}
