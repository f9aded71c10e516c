"""What `helm test` runs: it has each model do its job, through the main Service."""

import json
import os
import sys

import httpx

TOKENS = 8


def checked(response: httpx.Response, name: str) -> httpx.Response:
    if response.status_code != 200:
        sys.exit(f"for {name}, the gateway answered {response.status_code}: {response.text}")
    return response


def generate(client: httpx.Client, model: str) -> str:
    """The stream must be whole."""
    body = {
        "model": model,
        "prompt": "The tide",
        "max_tokens": TOKENS,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
    }
    # httpx's own line splitting also breaks at U+2028, which a model's text may hold.
    lines = checked(client.post("/v1/completions", json=body), model).content.split(b"\n")
    events = [line.removeprefix(b"data: ").decode() for line in lines if line.startswith(b"data: ")]
    choices = []
    for event in events:
        if event != "[DONE]":
            choices += json.loads(event).get("choices", [])
    tokens = sum(len(choice.get("token_ids") or []) for choice in choices)
    saw_done = events[-1:] == ["[DONE]"]
    if not saw_done or tokens != TOKENS or choices[-1]["finish_reason"] != "length":
        sys.exit(f"{model}'s stream ended after {tokens} of {TOKENS} tokens, with {events[-2:]}")
    text = "".join(choice["text"] for choice in choices)
    return f"streamed {tokens} tokens: {text!r}"


def embed(client: httpx.Client, model: str) -> str:
    response = client.post("/v1/embeddings", json={"model": model, "input": "The tide"})
    (result,) = checked(response, model).json()["data"]
    return f"embedded a text in {len(result['embedding'])} dimensions"


def classify(client: httpx.Client, model: str) -> str:
    response = client.post("/classify", json={"model": model, "input": "The tide"})
    (result,) = checked(response, model).json()["data"]
    return f"scored a text as {result['probs']}"


def main() -> None:
    url = os.environ["TIDEGATE_URL"]
    headers = {"authorization": f"Bearer {os.environ['TIDEGATE_API_KEY']}"}
    prefixes = [f"/fleets/{fleet}" for fleet in os.environ.get("FLEETS", "").split()] or [""]
    jobs = {"generate": generate, "embed": embed, "classify": classify}
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
            for prefix in prefixes:
                listing = checked(client.get(f"{prefix}/v1/models"), prefix or "the model")
                model = listing.json()["data"][0]
                outcome = jobs[model["task"]](client, model["id"])
                print(f"{outcome}, with {model['id']}")
    except httpx.HTTPError as error:
        sys.exit(
            f"no answer from {url}: {error!r}. A fleet that is loading or paused has no endpoints."
        )


if __name__ == "__main__":
    main()
