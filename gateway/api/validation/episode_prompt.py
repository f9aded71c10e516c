"""A conversation's prompt under an episode: an earlier call's ids, and then only what is new."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from gateway.api.validation.episode import EarlierCall, EarlierWanted, InEpisode
from gateway.api.validation.validator import Validator
from gateway.text.echoes import Echo, Transcript, defaults_of, digest_of
from gateway.text.errors import TextError
from gateway.text.fitting.pairing import paired
from gateway.text.next_turn import REPLY_MARK, TurnJoiner
from gateway.text.template_samples import TOOL, Message
from gateway.valid_request import TurnStart
from tidegate.runtime.errors import ApiError


@dataclass(frozen=True, slots=True)
class EpisodePrompt:
    episode: InEpisode
    validator: Validator
    encode_chat: Callable[..., list[int]]  # the codec's, with the request's options
    tools: list[Message]
    options: object  # JSON for all else that shapes the prompt; calls join only if it is the same
    continues_last_turn: bool

    def of(self, messages: list[Message]) -> tuple[list[int], TurnStart]:
        """Raises TextError, and `EarlierWanted`."""
        turns = paired([_without_empty_fields(message) for message in messages])
        transcript = self._new_transcript()
        echoes = transcript.read(self._with_images_named(turns))
        if echoes and not self.episode.has_looked:
            raise EarlierWanted([echo.exact_key for echo in echoes])
        if earlier := self.episode.earlier:
            # Rendered afresh, it may yet fit the context. If not, that gives the usual error.
            with suppress(TextError, ApiError):
                if prompt := self._going_on(earlier, echoes, turns):
                    return prompt, TurnStart(transcript, len(earlier.tokens))
            self.validator.images.forget_shown()
        return self.encode_chat(messages), TurnStart(transcript, 0)

    def _going_on(
        self, earlier: EarlierCall, echoes: list[Echo], turns: list[Message]
    ) -> list[int] | None:
        # An image that was fetched again may have changed the keys.
        echo = next((echo for echo in echoes if echo.exact_key == earlier.key), None)
        if not echo or not echo.agrees_with(earlier.note.thoughts):
            return None
        new = self._new_tokens(earlier, echo, turns)
        if new is None or len(earlier.tokens) + len(new) >= self.validator.card.max_model_len:
            return None
        prompt: list[int] = earlier.tokens.tolist() + new
        if self.validator.images:
            self.validator.images.placed_in(prompt)  # raises if the model wrote an image's token
        return prompt

    def _new_tokens(
        self, earlier: EarlierCall, echo: Echo, turns: list[Message]
    ) -> list[int] | None:
        if self.continues_last_turn and echo.end == len(turns):  # the model is to finish its reply
            return [] if earlier.note.ran_out_of_room and not self.validator.images else None
        run = turns[echo.start : echo.end]
        calls = [call for turn in run for call in turn.get("tool_calls", ())]
        joiner = TurnJoiner(self.validator.codec, self.validator.card.eos_token_ids, self._encode)
        last_token = int(earlier.tokens[-1])
        return joiner.tokens_after(turns[: echo.start], calls, turns[echo.end :], last_token)

    def _encode(self, turns: list[Message], *, is_whole: bool) -> list[int]:
        if is_whole:
            return self.encode_chat(turns, after=REPLY_MARK, add_special_tokens=False)
        return self.encode_chat(
            turns,
            after=REPLY_MARK,
            add_special_tokens=False,
            tools=[TOOL] if self.tools else None,
            add_generation_prompt=False,
            continue_final_message=False,
            images=None,
        )

    def _new_transcript(self) -> Transcript:
        validator = self.validator
        setting = [validator.card.digest, validator.adapter, self.tools, self.options]
        thoughts = validator.codec.formats.thoughts
        return Transcript(digest_of(setting), thoughts, defaults_of(self.tools))

    def _with_images_named(self, turns: list[Message]) -> list[Message]:
        images = self.validator.images
        if not images:
            return turns
        marks = self.validator.codec.image_marks
        return [turn | {"content": marks.replace(turn["content"], images.digest)} for turn in turns]


def _without_empty_fields(message: Message) -> Message:
    return {"content": ""} | {key: value for key, value in message.items() if value}
