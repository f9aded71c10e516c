"""What `helm test` runs: stream one completion through the main Service, and fail unless it is whole."""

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
    }
    with client.stream("POST", "/v1/completions", json={**body, "stream": True}) as response:
        if response.status_code != 200:
            sys.exit(f"the gateway answered {response.status_code}: {response.read().decode()}")
        # Split as bytes, since a model's text may hold Unicode's other line ends.
        lines = response.read().split(b"\n")
    return [line.removeprefix(b"data: ").decode() for line in lines if line.startswith(b"data: ")]


def main() -> None:
    url, headers = (
        os.environ["TIDEGATE_URL"],
        {"authorization": f"Bearer {os.environ['TIDEGATE_API_KEY']}"},
    )
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
            events = stream(client)
    except httpx.HTTPError as error:
        sys.exit(
            f"no stream from {url}: {error!r}. A fleet that is loading or paused has no endpoints."
        )
    chunks = [json.loads(event) for event in events if event != "[DONE]"]
    choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
    tokens = sum(len(choice.get("token_ids") or []) for choice in choices)
    if events[-1:] != ["[DONE]"] or tokens != TOKENS or choices[-1]["finish_reason"] != "length":
        sys.exit(f"the stream ended after {tokens} of {TOKENS} tokens, with {events[-2:]}")
    print(f"streamed {tokens} tokens: {''.join(choice['text'] for choice in choices)!r}")


if __name__ == "__main__":
    main()
