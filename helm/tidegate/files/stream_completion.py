"""What `helm test` runs: it streams a completion through the main Service, which must be whole."""

import json
import os
import sys

import httpx

TOKENS = 8


def stream(client: httpx.Client) -> list[str]:
    body = {
        "prompt": "The tide",
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
    }
    with client.stream("POST", "/v1/completions", json=body) as response:
        if response.status_code != 200:
            sys.exit(f"the gateway answered {response.status_code}: {response.read().decode()}")
        # httpx's own line splitting also breaks at U+2028, which a model's text may hold.
        lines = response.read().split(b"\n")
    return [line.removeprefix(b"data: ").decode() for line in lines if line.startswith(b"data: ")]


def main() -> None:
    url = os.environ["TIDEGATE_URL"]
    headers = {"authorization": f"Bearer {os.environ['TIDEGATE_API_KEY']}"}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
            events = stream(client)
    except httpx.HTTPError as error:
        sys.exit(
            f"no stream from {url}: {error!r}. A fleet that is loading or paused has no endpoints."
        )

    choices = []
    for event in events:
        if event != "[DONE]":
            choices += json.loads(event).get("choices", [])
    tokens = sum(len(choice.get("token_ids") or []) for choice in choices)
    saw_done = events[-1:] == ["[DONE]"]
    if not saw_done or tokens != TOKENS or choices[-1]["finish_reason"] != "length":
        sys.exit(f"the stream ended after {tokens} of {TOKENS} tokens, with {events[-2:]}")
    text = "".join(choice["text"] for choice in choices)
    print(f"streamed {tokens} tokens: {text!r}")


if __name__ == "__main__":
    main()
