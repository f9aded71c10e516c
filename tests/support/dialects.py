"""One way to ask, and one way to read the answer, for each route under /v1 that generates."""

import json
from dataclasses import dataclass, field

from tests.support.calls import ENDLESS, Call


@dataclass
class Answer:
    id: str | None = None
    model: str | None = None
    text: str = ""
    prompt: list | None = None
    tokens: list = field(default_factory=list)
    finish: str | None = None  # stop, length or abort
    spans: list | None = None
    version: str | None = None
    usage: tuple | None = None  # the prompt's tokens and the output's
    error: dict | None = None


class Dialect:
    path: str
    max_tokens_field = "max_tokens"
    stop_field = "stop"

    def __repr__(self):
        return self.path

    def body(self, text="a", max_tokens=ENDLESS, stop=None, **fields):
        return {
            **self.prompt(text),
            self.max_tokens_field: max_tokens,
            self.stop_field: stop,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "return_weight_versions": True,
            **fields,
        }

    def prompt(self, text):
        return {"messages": [{"role": "user", "content": text}]}

    def ask(self, server, headers=None, **options):
        return Asking(self, Call(server, self.path, self.body(**options), headers))

    def read_extensions(self, answer, holder):
        answer.prompt = holder["prompt_token_ids"]
        answer.tokens = holder["token_ids"]
        answer.spans = holder["weight_versions"]
        answer.version = holder["system_fingerprint"]


class Chat(Dialect):
    path = "/v1/chat/completions"

    def body(self, **options):
        return super().body(stream_options={"include_usage": True}, **options)

    def text_of(self, choice):
        return (choice.get("message") or choice["delta"]).get("content") or ""

    def read_whole(self, answer, reply):
        answer.id, answer.model = reply["id"], reply["model"]
        answer.version = reply["system_fingerprint"]
        answer.prompt = answer.prompt or reply.get("prompt_token_ids")
        for choice in reply["choices"]:
            answer.prompt = answer.prompt or choice.get("prompt_token_ids")
            answer.text += self.text_of(choice)
            answer.tokens += choice.get("token_ids", [])
            answer.finish = choice["finish_reason"]
            answer.spans = choice.get("weight_versions")
        if reply["usage"]:
            answer.usage = (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"])

    read_event = read_whole


class Completions(Chat):
    path = "/v1/completions"

    def prompt(self, text):
        return {"prompt": text}

    def text_of(self, choice):
        return choice["text"]


class Responses(Dialect):
    path = "/v1/responses"
    max_tokens_field = "max_output_tokens"

    def prompt(self, text):
        return {"input": text}

    def read_whole(self, answer, reply):
        answer.id, answer.model = reply["id"], reply["model"]
        answer.text = "".join(item["content"][0]["text"] for item in reply["output"])
        self._read_end(answer, reply)

    def read_event(self, answer, event):
        match event["type"]:
            case "response.created":
                answer.id, answer.model = event["response"]["id"], event["response"]["model"]
            case "response.output_text.delta":
                answer.text += event["delta"]
            case "response.completed" | "response.incomplete":
                self._read_end(answer, event["response"])

    def _read_end(self, answer, reply):
        answer.finish = "stop"
        if reply["status"] == "incomplete":
            reasons = {"max_output_tokens": "length", "abort": "abort"}
            answer.finish = reasons[reply["incomplete_details"]["reason"]]
        answer.usage = (reply["usage"]["input_tokens"], reply["usage"]["output_tokens"])
        self.read_extensions(answer, reply)


class Messages(Dialect):
    path = "/v1/messages"
    stop_field = "stop_sequences"

    def read_whole(self, answer, reply):
        answer.id, answer.model = reply["id"], reply["model"]
        answer.text = "".join(block["text"] for block in reply["content"])
        self._read_end(answer, reply, reply["usage"])

    def read_event(self, answer, event):
        match event["type"]:
            case "message_start":
                answer.id, answer.model = event["message"]["id"], event["message"]["model"]
            case "content_block_delta":
                answer.text += event["delta"]["text"]
            case "message_delta":
                self._read_end(answer, event["delta"], event["usage"])

    def _read_end(self, answer, end, usage):
        reasons = {"stop_sequence": "stop", "max_tokens": "length", "pause_turn": "abort"}
        answer.finish = reasons[end["stop_reason"]]
        prompt_tokens = usage["input_tokens"] + usage["cache_read_input_tokens"]
        answer.usage = (prompt_tokens, usage["output_tokens"])
        self.read_extensions(answer, end)


DIALECTS = [Chat(), Completions(), Responses(), Messages()]


class Asking:
    """A call that has been sent, and as much of its answer as has been read."""

    def __init__(self, dialect, call):
        self.dialect = dialect
        self.call = call
        self.answer = Answer()

    def read_some_text(self):
        while not self.answer.text:
            assert self._read_line(), self.answer
        return self

    def finish(self):
        with self.call:
            if self.call.response.headers["content-type"] == "application/json":
                self._read(self.dialect.read_whole, self.call.response.read())
            while self._read_line():
                pass
        assert bool(self.answer.finish) != bool(self.answer.error), self.answer
        return self.answer

    def _read_line(self):
        line = self.call.response.readline()
        if line.startswith(b"data: {"):
            self._read(self.dialect.read_event, line.removeprefix(b"data: "))
        return line

    def _read(self, reader, data):
        value = json.loads(data)
        if value.get("error"):
            self.answer.error = value["error"]
        else:
            reader(self.answer, value)
