"""The reply of /v1/chat/completions."""

import functools
import secrets
from typing import Any

from gateway.api.reply import Json, Reply
from gateway.dispatch.choice import Choice
from gateway.text.tool_calls import ToolParser
from tidegate.protocol.sampling import Score


class ChatReply(Reply):
    job = "chat"
    id_prefix = "chatcmpl-"

    @functools.cached_property
    def _parsers(self) -> dict[int, ToolParser]:
        return {}

    @functools.cached_property
    def _callers(self) -> set[int]:
        return set()

    def envelope(self, version: str, streaming: bool) -> Json:
        kind = "chat.completion.chunk" if streaming else "chat.completion"
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "system_fingerprint": version,
        }

    def opening(self, choice: Choice) -> Json:
        # The SDK's stream helper counts the logprobs of a choice's first chunk twice, so this has none.
        entry = {
            "index": choice.index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        return entry | {"token_ids": []} if self.options.token_ids else entry

    def about_prompt(self, choice: Choice) -> Json:
        about: Json = {"prompt_token_ids": self.plan.prompts[0]} if self.options.token_ids else {}
        if self.options.prompt_logprobs is not None:
            about["prompt_logprobs"] = self.prompt_logprobs(choice)
        return about

    def render(self, choice: Choice, text: Any, start: int, first: bool) -> Json | None:
        content, calls = self._split(choice, text)
        entry: Json = {"index": choice.index}
        if self.options.stream:
            delta: Json = {"content": content} if content else {}
            entry["delta"] = delta | {"tool_calls": calls} if calls else delta
        elif calls:
            whole_calls = [
                {key: value for key, value in call.items() if key != "index"} for call in calls
            ]
            entry["message"] = {
                "role": "assistant",
                "content": content or None,
                "refusal": None,
                "tool_calls": whole_calls,
            }
        else:
            entry["message"] = {"role": "assistant", "content": content, "refusal": None}
        entry["logprobs"] = None
        if self.plan.sampling.logprobs is not None:
            entry["logprobs"] = {
                "content": list(map(self._scored, choice.tokens[start:], choice.scores[start:])),
                "refusal": None,
            }
        entry["finish_reason"] = (
            "tool_calls"
            if choice.finish == "stop" and choice.index in self._callers
            else choice.finish
        )
        if self.options.token_ids:
            entry["token_ids"] = choice.tokens[start:]
        return (
            entry
            if choice.finish or entry["delta"] or entry["logprobs"] or self.options.token_ids
            else None
        )

    def _split(self, choice: Choice, text: Any) -> tuple[Any, list[Json]]:
        """The content in `text`, and one delta for each call that it touches."""
        options = self.plan.text
        if not options or not options.tool_format:
            return text, []
        if choice.index not in self._parsers:
            self._parsers[choice.index] = ToolParser(
                options.tool_format, options.tool_names, parallel=options.parallel_calls
            )
        parser = self._parsers[choice.index]
        content: list[str] = []
        calls: dict[int, Json] = {}
        for piece in parser.push(text) + (parser.flush() if choice.finish else []):
            if isinstance(piece, str):
                content.append(piece)
                continue
            call = calls.setdefault(
                piece.index, {"index": piece.index, "function": {"arguments": ""}}
            )
            call["function"]["arguments"] += piece.arguments
            if piece.name is not None:
                call |= {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                call["function"]["name"] = piece.name
                self._callers.add(choice.index)
        return "".join(content), list(calls.values())

    def _scored(self, token: int, score: Score) -> Json:
        return {
            **self._logprob(token, score[0]),
            "top_logprobs": [self._logprob(*rival) for rival in score[2]],
        }

    def _logprob(self, token: int, logprob: float) -> Json:
        return {
            "token": self.token_name(token),
            "logprob": logprob,
            "bytes": list(self.codec.token_bytes(token)),
        }
