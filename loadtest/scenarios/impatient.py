"""Clients that ask for a long reply and hang up. If an abort were lost, latency would climb and climb."""

import random

from locust import between, task

from loadtest.scenarios.streaming import StreamingUser, sentence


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
        # At 0 it leaves as soon as the request is accepted.
        self.stream(
            "impatient", "/v1/chat/completions", body, leave_after=random.choice((0, 1, 5, 20))
        )
