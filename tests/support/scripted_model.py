"""A gateway's text path and a worker's grammars in one process, around a scripted model."""

import asyncio
import json
from functools import cache
from itertools import cycle
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer

from engine_worker.backends.grammar import GrammarCompiler
from gateway.api.dialect import ReplyContext
from gateway.api.dialects import chat
from gateway.api.validation.catalog import Catalog
from gateway.settings import GatewaySettings
from gateway.text.choice import Choice
from gateway.text.codec import Codec, ServedModel
from tests.support import published_templates
from tidegate.protocol.model import ModelCard

QUESTION = {"role": "user", "content": "What now?"}


class GrammarRefused(Exception):
    """By the worker."""


class ScriptedModel:
    def __init__(self, files, **settings):
        self.files = files
        self.tokenizer = Tokenizer.from_str(files.tokenizer_json)
        self.codec = Codec(files)
        self.end = self.tokenizer.token_to_id(files.special_tokens["eos_token"])
        self.card = ModelCard(
            name="scripted",
            digest="",
            max_model_len=1 << 20,
            vocab_size=self.tokenizer.get_vocab_size(),
            dtype="float32",
            device="cpu",
            logprobs_mode="raw_logprobs",
            eos_token_ids=[self.end],
            sampling_defaults={},
            capacity=1,
        )
        served = ServedModel(self.card, files, self.codec)
        self.catalog = Catalog({"fleet": served}, GatewaySettings(**settings))
        self._grammars = GrammarCompiler(self.card, files)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def parse(self, dialect=chat, **body):
        if dialect is chat:
            body.setdefault("messages", [QUESTION])
        return dialect.parse(json.dumps(body).encode(), self.catalog)

    def prompt(self, **body):
        return self.codec.decode(self.parse(**body).request.prompts[0], skip_special_tokens=False)

    def reply(self, output, finish="stop", **body):
        """The whole reply, if the model writes `output`: text, or token ids."""
        reply, choice = self._begin(self.parse(**body))
        for _ in self._generate(choice, output, finish):
            pass
        return json.loads(reply.whole([choice]))

    def says(self, output, finish="stop", **body):
        """The reasoning, content and calls of that reply."""
        message = self.reply(output, finish, **body)["choices"][0]["message"]
        assert message.get("reasoning") == message.get("reasoning_content")
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(function["name"], function["arguments"]) for function in functions]
        return message.get("reasoning", ""), message["content"] or "", calls

    def chunks(self, output, finish="stop", sizes=(1,), **body):
        """The streamed reply, with a chunk after each of `sizes` tokens."""
        reply, choice = self._begin(self.parse(stream=True, **body))
        sizes = cycle(sizes)
        due = next(sizes)
        data = b""
        for _ in self._generate(choice, output, finish):
            if len(choice.tokens) >= due or choice.finish_reason:
                data += reply.next_events(choice)
                due += next(sizes)
        data += reply.last_events([choice], None)
        return [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]

    def streams(self, output, finish="stop", sizes=(1,), **body):
        """The same as `says`, added up from the chunks."""
        reasoning = content = ""
        calls = []
        for chunk in self.chunks(output, finish, sizes, **body):
            delta = chunk["choices"][0]["delta"]
            assert delta.get("reasoning") == delta.get("reasoning_content")
            reasoning += delta.get("reasoning", "")
            content += delta.get("content", "")
            for piece in delta.get("tool_calls", ()):
                if "id" in piece:
                    calls.append((piece["function"]["name"], ""))
                assert piece["index"] == len(calls) - 1
                calls[-1] = (calls[-1][0], calls[-1][1] + piece["function"]["arguments"])
        return reasoning, content, calls

    def allowed_after(self, **body):
        """A function from the output so far, which may only grow, to the tokens allowed next."""
        sequence = SimpleNamespace(state="held", sampling=self.parse(**body).request.sampling)
        matchers = []
        scheduler = SimpleNamespace(constrain=lambda _, matcher: matchers.append(matcher))
        grammar = sequence.sampling.grammar
        refusal = asyncio.run(self._grammars.constrain(scheduler, [sequence], grammar))
        if refusal:
            raise GrammarRefused(refusal.message)

        def allowed(output):
            mask = np.frombuffer(matchers[0].allowed(output), np.uint8)
            return np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()

        return allowed

    def may_write(self, output, **body):
        allowed = self.allowed_after(**body)
        tokens = [*self.encode(output), self.end]
        return all(token in allowed(tokens[:place]) for place, token in enumerate(tokens))

    def _begin(self, parsed):
        request = parsed.request
        reply = parsed.make_reply(ReplyContext("id", request, "scripted", self.codec))
        choice = Choice(0, 0, request.prompts[0], request.text, self.codec)
        choice.begin_span("v0")
        self._request = request
        return reply, choice

    def _generate(self, choice, output, finish):
        """Yields after each token. Logprobs are made up from the ids."""
        tokens = self.encode(output) if isinstance(output, str) else output
        if finish == "stop":
            tokens = [*tokens, self.end]
        sampling = self._request.sampling
        for place, token in enumerate(tokens, 1):
            extra = {"finish": finish} if place == len(tokens) else {}
            if sampling.logprobs is not None:
                extra["score"] = _score(token)
            if sampling.prompt_logprobs is not None and place == 1:
                extra["prompt_scores"] = [_score(each) for each in self._request.prompts[0][1:]]
            choice.push_with(token, extra, [self.end])
            yield
            if choice.finish_reason:
                return


def _score(token):
    return -token / 4, 2, [(token + 1, 0.0), (token, -token / 4)]


@cache
def published_model(name, **settings):
    return ScriptedModel(published_templates.files_of(name), **settings)


def tool(name, properties=None, required=(), strict=None, **keywords):
    parameters = {"type": "object", "properties": properties or {}, "required": list(required)}
    function = {"name": name, "description": "A tool.", "parameters": parameters | keywords}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
