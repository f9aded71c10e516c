"""A trainer's rollouts, back to back: groups of samples from one prompt, as ids with logprobs."""

import random
import time

from locust import task

from loadtest.scenarios.streaming import StreamingUser

_GROUP_SIZE = 8
# Ids that any vocabulary has, so that the scenario needs no tokenizer.
_TOKEN_IDS = range(10, 250)


class Trainer(StreamingUser):
    @task
    def sample_group(self) -> None:
        sampling = {
            "n": _GROUP_SIZE,
            "max_tokens": random.randint(32, 128),
            "ignore_eos": True,
            "logprobs": 0,
        }
        body = {"token_ids": random.choices(_TOKEN_IDS, k=128), "sampling_params": sampling}
        reply = self.stream("rollout", "/inference/v1/generate", body)
        if reply is None:
            # A paused fleet refuses at once, so without a rest we would ask it in a tight loop.
            time.sleep(1)
