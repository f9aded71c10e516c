"""An episode around a scripted model, with a dictionary for its store."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from gateway.api.dialect import ReplyContext
from gateway.api.dialects import chat
from gateway.api.stored.episode_records import Earlier
from gateway.api.turns.records import Arrival, call_of
from gateway.api.validation.episode import EarlierCall, EarlierWanted, InEpisode, Note
from gateway.text.choice import Choice

# What the families' generation configs list beside their `eos_token`.
_MORE_END_TOKENS = [
    "<|call|>",
    "<|tool_response>",
    "<|observation|>",
    "<|eom_id|>",
    "<|endoftext|>",
]


class Episode:
    def __init__(self, model, end_tokens=None, **card):
        more = map(model.tokenizer.token_to_id, end_tokens or _MORE_END_TOKENS)
        ends = [token for token in more if token is not None]
        self.model = model
        self.card = replace(model.card, eos_token_ids=ends + [model.end] * (not end_tokens), **card)
        served = replace(model.catalog.models["fleet"], card=self.card)
        self._catalog = replace(model.catalog, models={"fleet": served})
        self._recorded = {}

    def parse(self, dialect=chat, **body):
        def attempt(episode):
            return dialect.parse(json.dumps(body).encode(), replace(self._catalog, episode=episode))

        try:
            return attempt(InEpisode({}, False))
        except EarlierWanted as wanted:
            found = [self._recorded[key] for key in wanted.args[0] if key in self._recorded]
        return attempt(InEpisode({}, False, True, found[-1] if found else None))

    def prompt(self, **body):
        """The text that is kept of earlier calls, and the text that is new."""
        request = self.parse(**body).request
        kept = request.turn_start.kept_tokens
        return self.text(request.prompts[0][:kept]), self.text(request.prompts[0][kept:])

    def reply(self, output, **body):
        """The model writes `output`. Unless that has an end token, it runs out of room."""
        parsed = self.parse(**body)
        valid = parsed.request
        codec = self.model.codec
        choice = Choice(0, 0, valid.prompts[0], valid.text, codec, logprobs={})
        choice.begin_span("v0")
        ends = self.card.eos_token_ids
        tokens = self.model.encode(output)
        for place, token in enumerate(tokens, 1):
            extra = {"score": (-1.0, 1, [])}
            if place == len(tokens):
                extra["finish"] = "stop" if token in ends else "length"
            if not choice.finish_reason:
                choice.push_with(token, extra, ends)
        request = SimpleNamespace(
            ids=["id"],
            output=SimpleNamespace(valid=valid, model=SimpleNamespace(card=self.card)),
            timeline=SimpleNamespace(last_decoder="worker"),
        )
        earlier = Earlier(0, "parent", None, b"")
        call = call_of(choice, request, Arrival("/route", 0, "", False), earlier)
        whole = np.array(valid.prompts[0] + choice.tokens)
        for key in call.keys:
            self._recorded[key] = EarlierCall(key, whole, Note(*json.loads(call.note)))
        reply = parsed.make_reply(ReplyContext("id", valid, "scripted", codec))
        return json.loads(reply.whole([choice]))

    def says(self, output, **body):
        return self.reply(output, **body)["choices"][0]["message"]

    def text(self, tokens):
        return self.model.codec.decode(tokens, skip_special_tokens=False)
