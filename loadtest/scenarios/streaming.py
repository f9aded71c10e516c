"""What the scenarios share: a user that reads a stream and reports its timings."""

import os
import random
import time
from collections.abc import Iterator
from typing import Any

import orjson
import requests
from locust import HttpUser

Json = dict[str, Any]
_WORDS = ("tide", "gate", "river", "harbour", "moon", "salt", "current", "shore", "boat", "storm")


def sentence(words: int) -> str:
    return " ".join(random.choices(_WORDS, k=words))


class _Failed(Exception):
    pass


class StreamingUser(HttpUser):
    abstract = True
    host = "http://127.0.0.1:8000"

    def on_start(self) -> None:
        # Not `self.client`, which would count a stream as done once its head had come.
        self.http = requests.Session()
        self.http.trust_env = False
        if key := os.environ.get("TIDEGATE_API_KEY"):
            self.http.headers["authorization"] = f"Bearer {key}"

    def on_stop(self) -> None:
        self.http.close()

    def stream(
        self, name: str, path: str, body: Json, leave_after: int | None = None
    ) -> str | None:
        """The reply's text, or None after a failure. Hangs up once it has `leave_after` tokens."""
        began, text, total = time.perf_counter(), "", 0
        heard: dict[int, float] = {}  # when each choice last had a token
        try:
            with self.http.post(
                f"{self.host.rstrip('/')}{path}",
                json=body | {"stream": True},
                stream=True,
                timeout=60,
            ) as response:
                if response.status_code != 200:
                    raise _Failed(f"status {response.status_code}: {response.text[:200]}")
                choices = _choices(response)
                while (leave_after is None or total < leave_after) and (
                    choice := next(choices, None)
                ):
                    now, index, count = (
                        time.perf_counter(),
                        choice["index"],
                        len(choice.get("token_ids") or ()),
                    )
                    text += choice.get("delta", {}).get("content") or ""
                    if not count:
                        continue
                    if not heard:
                        self._report("TTFT", name, now - began)
                    # Tokens that share a chunk share its wait, so that batching can't skew the figure.
                    for _ in range(count if index in heard else 0):
                        self._report("ITL", name, (now - heard[index]) / count)
                    heard[index], total = now, total + count
        except (requests.RequestException, _Failed) as error:
            self._report("POST", name, time.perf_counter() - began, total, error)
            return None
        self._report("POST", name, time.perf_counter() - began, total)
        return text

    def _report(
        self, kind: str, name: str, seconds: float, tokens: int = 0, error: Exception | None = None
    ) -> None:
        self.environment.events.request.fire(
            request_type=kind,
            name=name,
            response_time=seconds * 1000,
            response_length=tokens,
            exception=error,
        )


def _choices(response: requests.Response) -> Iterator[Json]:
    done = False
    # Read to the end, so that the connection can be used again.
    for line in response.iter_lines(chunk_size=1 << 16):
        done |= line == b"data: [DONE]"
        if line.startswith(b"data: {"):
            event = orjson.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise _Failed(event["error"]["message"])
            yield from event["choices"]
    if not done:
        raise _Failed("the stream ended without [DONE]")
