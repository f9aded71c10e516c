"""Embedding texts over HTTP, beside sentence-transformers in this process, on the same cores."""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from loadtest.bench.figures import Figure, medians_in_turns
from loadtest.bench.stacks import new_fleet
from loadtest.harness.processes import Server
from loadtest.harness.references import import_sentence_transformers
from tidegate.protocol.pooling import decode_vector

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TEXTS = 1000
_LONGEST_WORDS = 250
_QUERIES = 100
_PER_REQUEST = 32  # as sentence-transformers' own batches
_CLIENTS = 8
_TOLERANCE = 1e-4

Vectors = NDArray[np.float32]
Embed = Callable[[list[str]], Vectors]


def measure(rounds: int) -> list[Figure]:
    reference = import_sentence_transformers().SentenceTransformer(MODEL, device="cpu")
    texts = _mixed_texts(reference.tokenizer.get_vocab())
    queries = sorted(texts, key=len)[:_QUERIES]
    with new_fleet() as fleet:
        gateway = fleet.start(model=MODEL, engine="torch", threads=None).gateway
        post = partial(_post, gateway)
        encode: Embed = partial(reference.encode, show_progress_bar=False)
        if np.abs(post(texts[::20]) - encode(texts[::20])).max() > _TOLERANCE:
            raise RuntimeError("the two give different vectors")
        in_bulk: dict[str, Embed] = {
            "Tidegate": post,
            "sentence-transformers": encode,
            f"Tidegate, {_CLIENTS} clients of {_PER_REQUEST}": partial(_from_many_clients, post),
        }
        alone: dict[str, Embed] = {"Tidegate": post, "sentence-transformers": encode}
        rates = medians_in_turns(in_bulk, rounds, lambda embed: _rate(embed, [texts]))
        singly = medians_in_turns(alone, rounds, lambda embed: _rate(embed, [[q] for q in queries]))
    return [
        Figure(f"{_TEXTS:,} texts of mixed length", "texts/s", rates),
        Figure("Short texts, one at a time", "texts/s", singly),
    ]


def _mixed_texts(vocabulary: dict[str, int]) -> list[str]:
    """As many are of 4 to 8 words as of 125 to 250. Each word is one token."""
    chance = random.Random(0)
    words = sorted(word for word in vocabulary if word.isascii() and word.isalpha())
    lengths = [round(4 * (_LONGEST_WORDS / 4) ** chance.random()) for _ in range(_TEXTS)]
    return [" ".join(chance.choices(words, k=length)) for length in lengths]


def _post(gateway: Server, texts: list[str]) -> Vectors:
    body = {"model": "tiny", "input": texts, "encoding_format": "base64"}
    reply = gateway.post("/v1/embeddings", body, timeout=300).raise_for_status().json()
    return np.stack([decode_vector(item["embedding"]) for item in reply["data"]])


def _from_many_clients(embed: Embed, texts: list[str]) -> Vectors:
    requests = [texts[first : first + _PER_REQUEST] for first in range(0, len(texts), _PER_REQUEST)]
    with ThreadPoolExecutor(_CLIENTS) as clients:
        return np.concatenate(list(clients.map(embed, requests)))


def _rate(embed: Embed, calls: list[list[str]]) -> float:
    began = time.perf_counter()
    count = sum(len(embed(texts)) for texts in calls)
    return count / (time.perf_counter() - began)
