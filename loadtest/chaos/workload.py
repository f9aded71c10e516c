"""What the clients ask for: random requests, and the HTTP bodies that carry them."""

import random
import string

from loadtest.chaos.history import Json, Request, Route
from loadtest.harness.checkpoints import byte_tokenizer

PATHS: dict[Route, str] = {
    "generate": "/inference/v1/generate",
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
}
# Minutes of work, so that a request whose cancellation was lost is still there at the next audit.
ENDLESS_TOKENS = 30_000
# If a prompt ends within a character, the reply's text finishes that character, and no longer
# matches the reply's own tokens. So prompts are made of letters, which are one token each.
_LETTER_TOKENS = byte_tokenizer().encode(string.ascii_letters).ids
# Prompts begin with one of this many prefixes, so that the prefix cache gets hits.
_SHARED_PREFIXES = 20


def random_prompt(rng: random.Random, length: int) -> tuple[int, ...]:
    return tuple(rng.choices(_LETTER_TOKENS, k=length))


def random_request(rng: random.Random, may_be_text_only: bool, adapters: list[str]) -> Request:
    route = rng.choice(list(PATHS))
    prefix_rng = random.Random(rng.randrange(_SHARED_PREFIXES))
    prefix = random_prompt(prefix_rng, length=rng.choice((0, 32, 64)))

    # Most replies are short. The others are cut off by the client, long, or ended by a stop string.
    max_tokens = rng.randint(1, 40)
    hang_up_after = None
    stop = None
    draw = rng.random()
    if draw < 0.15:
        max_tokens = ENDLESS_TOKENS
        hang_up_after = rng.uniform(0, 0.6)
    elif draw < 0.2:
        max_tokens = rng.randint(100, 250)
    elif draw < 0.3 and route != "generate":
        max_tokens = 100
        stop = rng.choice(string.ascii_letters)

    # Its tokens can be checked only if its prompt is known, and no stop string hides any.
    shows_every_token = route == "completions" and not stop
    adapter = rng.choice(adapters) if adapters and rng.random() < 0.4 else None
    return Request(
        route=route,
        prompt=prefix + random_prompt(rng, length=rng.randint(1, 20)),
        max_tokens=max_tokens,
        seed=rng.choice((0, rng.randint(1, 1 << 30))),
        n=rng.choice((1, 1, 1, 1, 2, 4)),
        stream=rng.random() < 0.85,
        stop=stop,
        hang_up_after=hang_up_after,
        trainer=rng.random() < 0.4,
        text_only=may_be_text_only and shows_every_token and rng.random() < 0.5,
        adapter=adapter,
    )


def body_of(request: Request, with_logprobs: bool) -> Json:
    body: Json = {
        "stream": request.stream,
        "stream_options": {"include_usage": True} if request.stream else None,
    }
    if request.adapter:
        body["model"] = request.adapter
    sampling: Json = {
        "max_tokens": request.max_tokens,
        "n": request.n,
        "temperature": 1 if request.seed else 0,
        "seed": request.seed,
        "ignore_eos": True,
    }
    if with_logprobs:
        # The other routes take the number of alternatives.
        sampling["logprobs"] = True if request.route == "chat" else 0
    if request.route == "generate":
        body["token_ids"] = request.prompt
        body["sampling_params"] = sampling
        return body

    body |= sampling
    body["stop"] = request.stop
    body["return_token_ids"] = not request.text_only
    body["return_weight_versions"] = not request.text_only
    if request.route == "completions":
        body["prompt"] = request.prompt
    else:
        text = "".join(string.ascii_lowercase[token % 26] for token in request.prompt)
        body["messages"] = [{"role": "user", "content": text}]
    return body
