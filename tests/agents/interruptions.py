"""Control calls that come while a client is getting its answer."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from loadtest.harness.waiting import wait_for
from tests.agents.scripted_worker import script

LONG_TEXT = "High tide." * 200
LONG_ANSWER = script(LONG_TEXT)


@contextmanager
def in_mid_answer(gateway, *paths):
    def generated():
        return gateway.status()["workers"][0]["generated_tokens"]

    def interrupt(before):
        wait_for(lambda: generated() > before + 10)
        for path in paths:
            gateway.call(path)

    with ThreadPoolExecutor(1) as thread:
        interruption = thread.submit(interrupt, generated())
        yield
        interruption.result()
