"""Clients that ask for a long reply and hang up. If aborts were lost, latency would keep rising."""

import random

from locust import between, task

from loadtest.scenarios.streaming import StreamingUser, sentence

# At 0 the client hangs up as soon as its request is accepted.
_TOKENS_BEFORE_HANGING_UP = (0, 1, 5, 20)


class Impatient(StreamingUser):
    wait_time = between(0.05, 0.3)

    @task
    def ask_and_leave(self) -> None:
        body = {
            "messages": [{"role": "user", "content": sentence(20)}],
            "max_tokens": 30_000,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        tokens = random.choice(_TOKENS_BEFORE_HANGING_UP)
        self.stream("impatient", "/v1/chat/completions", body, leave_after=tokens)
