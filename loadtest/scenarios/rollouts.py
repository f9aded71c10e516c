"""A trainer's rollouts: groups of samples from one prompt, as token ids with logprobs, back to back."""

import random
import time

from locust import task

from loadtest.scenarios.streaming import StreamingUser

_GROUP = 8
# Ids that any vocabulary has, so that the scenario needs no tokenizer.
_TOKEN_IDS = range(10, 250)


class Trainer(StreamingUser):
    @task
    def sample_group(self) -> None:
        sampling = {
            "n": _GROUP,
            "max_tokens": random.randint(32, 128),
            "ignore_eos": True,
            "logprobs": 0,
        }
        body = {"token_ids": random.choices(_TOKEN_IDS, k=128), "sampling_params": sampling}
        if self.stream("rollout", "/inference/v1/generate", body) is None:
            time.sleep(1)  # a paused fleet refuses at once, and must not be asked in a tight loop
