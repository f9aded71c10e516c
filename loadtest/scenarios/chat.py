"""Conversations: each turn resends the history, so it should find a warm prefix cache."""

import random

from locust import between, task

from loadtest.scenarios.streaming import Json, StreamingUser, sentence

_TURNS = 4


class Chatter(StreamingUser):
    wait_time = between(0.2, 1)

    @task
    def converse(self) -> None:
        messages: list[Json] = [{"role": "system", "content": "You are a helpful assistant."}]
        for _ in range(_TURNS):
            messages.append({"role": "user", "content": f"Write a story about: {sentence(12)}"})
            body = {
                "messages": messages,
                "max_tokens": random.randint(16, 96),
                "return_token_ids": True,
            }
            reply = self.stream("chat", "/v1/chat/completions", body)
            if reply is None:
                return
            messages.append({"role": "assistant", "content": reply})
            self.wait()  # type: ignore[no-untyped-call]
