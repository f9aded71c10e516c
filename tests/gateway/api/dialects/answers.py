"""What the scripted worker is made to say: a task with a tool, and a long answer to interrupt."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pydantic import BaseModel

from loadtest.harness.waiting import wait_for
from tests.gateway.api.dialects.scripted_worker import script

THOUGHT = "The table will know."
ARGUMENTS = '{"port": "Brest"}'
REPORT = '{"port": "Brest", "metres": 7}'


class Port(BaseModel):
    port: str


class Report(BaseModel):
    port: str
    metres: int


def thinking(text=THOUGHT):
    return f"<think>\n{text}\n</think>\n\n"


def call(name="tide", arguments=ARGUMENTS):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def forced_call(name="tide", arguments=ARGUMENTS):
    return f'[{{"name": "{name}", "arguments": {arguments}}}]'


TWO_TURNS = script(thinking() + call(), thinking("It is high.") + REPORT)
LONG_TEXT = "High tide." * 200
LONG_ANSWER = script(LONG_TEXT)


@contextmanager
def in_mid_answer(gateway, *paths):
    """Makes these control calls while a client is getting its answer."""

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
