"""Making routes, and asking who answers."""

import itertools
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from loadtest.harness.waiting import wait_for

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "a"}]
BODIES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 3},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 3},
    "/v1/completions": {"prompt": "a", "max_tokens": 3},
    "/v1/responses": {"input": "a", "max_output_tokens": 3},
}
USERS = [f"user-{number}" for number in range(40)]


def load(fleets, name):
    body = {"lora_name": name, "lora_path": str(fleets.adapter)}
    fleets["old"].gateway.call("/load_lora_adapter", body)


def try_put(gateway, name, **weights):
    return gateway.http.put(f"/routes/{name}", json={"models": weights})


def put(gateway, name="chat", **weights):
    reply = try_put(gateway, name, **weights)
    assert reply.status_code == 200, reply.text
    return reply.json()


def ask(gateway, model="chat", key="sk-admin", **fields):
    body = {"model": model, "messages": MESSAGES, "max_tokens": 1, **fields}
    return gateway.post(CHAT, body, headers=bearer(key))


def who(gateway, model="chat", **fields):
    reply = ask(gateway, model, **fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["model"]


def sides(gateway, model="chat", **fields):
    return {user: who(gateway, model, user=user, **fields) for user in USERS}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def listed(gateway, key="sk-admin"):
    return [each["id"] for each in gateway.get("/v1/models", headers=bearer(key)).json()["data"]]


@contextmanager
def under_load(gateways, stream=(False, True)):
    """Gives a function that waits for answers. A request that fails fails the test."""

    def keep_asking(gateway, streams):
        for path, body in itertools.cycle(BODIES.items()):
            if done.is_set():
                return
            reply = gateway.post(path, body | {"model": "chat", "stream": streams})
            assert reply.status_code == 200, reply.text
            assert not re.search(r'"error":\{|"abort"', reply.text), reply.text
            [model] = set(re.findall(r'"model":"(\w+)"', reply.text))
            answered.append(model)

    def wait(count):
        """Gives who answered that many requests, all begun after this call."""
        start = len(answered) + len(clients)
        wait_for(lambda: len(answered) >= start + count or any(each.done() for each in clients))
        return Counter(answered[start:])

    answered = []
    done = threading.Event()
    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(keep_asking, each, way) for each in gateways for way in stream]
        try:
            yield wait
        finally:
            done.set()
            for client in clients:
                client.result()
