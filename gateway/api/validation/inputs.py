"""From a body's texts, pairs, ids or conversations to the request that embeds or scores them.

Texts and pairs get the ids that sentence-transformers gives them. It cuts whatever is too long,
whereas here that is refused unless the caller has asked.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import repeat
from typing import Any, Literal

from gateway.api.validation.bodies import bad, validate
from gateway.api.validation.chat_messages import ConversationFields, Messages, as_conversation
from gateway.api.validation.conversation import conversation_prompt
from gateway.api.validation.input_fields import InputFields, SingleInputFields
from gateway.api.validation.tasks import check_takes_messages
from gateway.api.validation.validator import Validator, blaming, or_default
from gateway.text.errors import TooLong
from gateway.text.input_template import InputTemplate
from gateway.text.inputs import Frame, cut, share_out
from gateway.text.interruption import stop_if_asked
from gateway.valid_request import ValidRequest
from tidegate.protocol.pooling import PooledInput
from tidegate.protocol.sampling import Sampling
from tidegate.runtime.errors import ApiError

# A query is repeated for each document, so a small body can come to many tokens.
MOST_TOKENS = 1 << 22

Kind = Literal["query", "document"]

_NO_FRAME = Frame([], [], [])
_PLAIN = PooledInput()
_FOREIGN_IDS = (
    "Ids from another tokenizer would give a wrong vector. LangChain's OpenAIEmbeddings sends "
    "tiktoken's, unless it is given check_embedding_ctx_length=False"
)


class _OneConversation(ConversationFields):
    messages: Messages


class Inputs:
    """Collects one request's inputs. Its methods raise ApiError."""

    def __init__(self, fields: InputFields, validator: Validator) -> None:
        assert validator.card.pooling
        self._pooling = validator.card.pooling
        self._fields = fields
        self._validator = validator
        self._encoder = validator.codec.inputs
        self._truncates, self._limit = _length_limit(fields, validator)
        self._side = fields.truncation_side or self._pooling.truncation_side
        self._adds_special_tokens = or_default(fields.add_special_tokens, True)
        before, after = validator.codec.added_ids
        self._text_frame = Frame(before, [], after)
        self._prompts: list[list[int]] = []
        self._pooled: list[PooledInput] = []
        self._tokens = 0

    def request(self, param: str) -> ValidRequest:
        return ValidRequest(
            prompts=self._prompts,
            pooled=self._pooled,
            n=1,
            sampling=Sampling(max_tokens=0),
            seeded=False,
            text=None,
            priority=self._fields.priority or 0,
            cache_salt="",
            prefixes=[],
            prompt_param=param,
            grammar_param=None,
            fleet=self._validator.fleet,
            model_name=self._fields.model,
            weight_version=self._fields.weight_version,
        )

    def add_input(
        self, fields: SingleInputFields, as_sent: dict[str, Any], kind: Kind | None = None
    ) -> str:
        """Returns the name of the field that had them."""
        if (fields.input is None) == (fields.messages is None):
            raise bad("input", "give either input or messages")
        inputs: list[Any] = fields.input or []
        are_ids = bool(inputs) and isinstance(inputs[0], list)
        prompt = self._prompt_for(kind)
        is_chosen = fields.prompt_name or prompt != self._prompt_for()
        if prompt and is_chosen and (are_ids or fields.messages is not None):
            param = "prompt_name" if fields.prompt_name else "input_type"
            raise bad(param, "the model's prompts go before texts, not before ids or messages")
        if fields.messages is not None:
            self._add_conversations(fields.messages, as_sent)
            return "messages"
        if are_ids:
            self._add_ids("input", inputs)
        else:
            self.add_texts("input", inputs, kind)
        return "input"

    def add_texts(self, param: str, texts: list[str], kind: Kind | None) -> None:
        self.check_count(param, texts)
        prompt = self._prompt_for(kind)
        if self._pooling.uses_chat_template:
            self._add_templated(param, [{"user": text} for text in texts], prompt, kind)
            return
        frame = self._text_frame if self._adds_special_tokens else _NO_FRAME
        room = self._room_within(frame)
        with blaming(param):
            pooled = self._without_prompt(prompt, frame)
            encoded = self._encoder.encode_each([prompt + text for text in texts], room, self._side)
            for index, text in enumerate(encoded):
                name = f"{param}[{index}]"
                self._check_length(name, text.length + frame.size, text.is_estimate)
                self._add(name, frame.around(text.ids), pooled)

    def add_pairs(self, param: str, queries: list[str], documents: list[str]) -> None:
        """There is one query, or one for each document. `param` names the documents."""
        self.check_count(param, documents)
        prompt = self._prompt_for()
        if self._pooling.uses_chat_template:
            pairs = zip(_for_each(queries, documents), documents, strict=True)
            texts = [{"query": query, "document": document} for query, document in pairs]
            self._add_templated(param, texts, prompt)
            return
        frame = self._encoder.pair_frame(add_special_tokens=self._adds_special_tokens)
        room = self._room_within(frame)
        side = self._side
        with blaming(param):
            firsts = self._encoder.encode_each([prompt + each for each in queries], room, side)
            if len(queries) == 1:
                firsts = repeat(next(firsts))
            for index, second in enumerate(self._encoder.encode_each(documents, room, side)):
                name = f"{param}[{index}]"
                first = next(firsts)
                length = first.length + second.length + frame.size
                is_estimate = first.is_estimate or second.is_estimate
                self._check_length(name, length, is_estimate, " with its query")
                of_first, of_second = share_out(first.length, second.length, room)
                ids = frame.around(cut(first.ids, of_first, side), cut(second.ids, of_second, side))
                self._add(name, ids, PooledInput(frame.second_start(of_first, of_second)))

    def check_count(self, param: str, inputs: Sequence[object]) -> None:
        most = self._validator.settings.max_choices
        count = len(self._prompts) + len(inputs)
        if not inputs:
            raise bad(param, "must not be an empty list")
        if count > most:
            raise bad(param, f"{count} inputs are more than the limit of {most} (--max-choices)")

    def _prompt_for(self, kind: Kind | None = None) -> str:
        """What the model's files put before a text."""
        prompts = self._pooling.prompts
        name = self._fields.prompt_name
        if name is not None and name not in prompts:
            known = ", ".join(map(repr, prompts)) or "none"
            raise bad("prompt_name", f"the model has no prompt {name[:80]!r}; it has {known}")
        for each in (name, kind, self._pooling.default_prompt):
            if each in prompts:
                return prompts[each]
        return ""

    def _add_ids(self, param: str, inputs: list[list[int]]) -> None:
        """They are taken as they are, unless `add_special_tokens` is true."""
        self.check_count(param, inputs)
        frame = self._text_frame
        for index, ids in enumerate(inputs):
            name = f"{param}[{index}]"
            self._check_ids_are_own(name, ids)
            if self._fields.add_special_tokens and not frame.is_around(ids):
                ids = frame.around(ids)
            self._check_length(name, len(ids))
            if len(ids) > self._limit and frame.is_around(ids):
                own = ids[len(frame.before) : len(ids) - len(frame.after)]
                ids = frame.around(cut(own, self._room_within(frame), self._side))
            self._add(name, cut(ids, self._limit, self._side))

    def _check_ids_are_own(self, param: str, ids: list[int]) -> None:
        try:
            self._validator.check_in_vocabulary(param, ids)
        except ApiError as error:
            raise ApiError(400, f"{error.message}. {_FOREIGN_IDS}", param) from None
        frame = self._text_frame
        is_vouched_for = self._fields.add_special_tokens is not None
        if (
            ids
            and self._pooling.task == "embed"
            and not is_vouched_for
            and not frame.is_around(ids)
        ):
            lacking = self._validator.codec.decode(frame.around([]), skip_special_tokens=False)
            raise bad(
                param,
                f"these ids lack what the model's tokenizer puts around a text: {lacking}. "
                f"{_FOREIGN_IDS}. If they are the model's own, set add_special_tokens",
            )

    def _add_conversations(self, messages: list[Any], as_sent: dict[str, Any]) -> None:
        validator = self._validator
        check_takes_messages(validator.model)
        conversations = messages if messages and isinstance(messages[0], list) else [messages]
        self.check_count("messages", conversations)
        for index, turns in enumerate(conversations):
            stop_if_asked()
            fields = validate(_OneConversation, as_sent | {"messages": turns})
            conversation = as_conversation(fields.messages, fields, as_sent.get("tools"), validator)
            # As in vLLM and transformers, since such a model reads a finished conversation.
            opens_turn = bool(fields.add_generation_prompt)
            conversation = replace(conversation, add_generation_prompt=opens_turn)
            ids = conversation_prompt(conversation, validator, validator.counting_limit)
            name = f"messages[{index}]" if conversations is messages else "messages"
            self._check_length(name, len(ids))
            self._add(name, cut(ids, self._limit, self._side))

    def _add_templated(
        self, param: str, inputs: list[dict[str, str]], prompt: str, kind: Kind | None = None
    ) -> None:
        """Each input has its texts by role. One that is cut keeps the end of the template."""
        validator = self._validator
        variables = ({"task": kind} if kind else {}) | (self._fields.chat_template_kwargs or {})
        with blaming(param):
            template = InputTemplate(
                validator.codec, list(inputs[0]), prompt, variables, validator.counting_limit
            )
            ending = template.ending[-self._limit :]
            for index, texts in enumerate(inputs):
                name = f"{param}[{index}]"
                if self._truncates:
                    texts = {role: self._not_far_too_long(text) for role, text in texts.items()}
                try:
                    ids = template.encode(texts)
                except TooLong as error:
                    raise self._too_long(name, f"{error.length} tokens") from None
                self._check_length(name, len(ids))
                if len(ids) > self._limit:
                    ids = cut(ids, self._limit, self._side)[: self._limit - len(ending)] + ending
                self._add(name, ids)

    def _not_far_too_long(self, text: str) -> str:
        return self._encoder.shortened(text, 2 * self._limit, self._side)

    def _without_prompt(self, prompt: str, frame: Frame) -> PooledInput:
        if not prompt or self._pooling.include_prompt:
            return _PLAIN
        alone = self._validator.codec.encode(prompt, add_special_tokens=False, limit=None)
        return PooledInput(skip=min(len(frame.around(alone)), self._limit) - bool(frame.after))

    def _room_within(self, frame: Frame) -> int:
        if self._limit <= frame.size:
            problem = f"must be more than the {frame.size} special tokens that the model adds"
            raise bad("truncate_prompt_tokens", problem)
        return self._limit - frame.size

    def _check_length(
        self, name: str, length: int, is_estimate: bool = False, counted_with: str = ""
    ) -> None:
        if length > self._limit and not self._truncates:
            tokens = f"about {length} tokens" if is_estimate else f"{length} tokens"
            raise self._too_long(name, tokens + counted_with)

    def _too_long(self, name: str, length: str) -> ApiError:
        return bad(
            name,
            f"the input is too long: {length} > {self._limit}, the maximum context length; "
            "split it, or set truncate_prompt_tokens to -1 to have it cut",
            "context_length_exceeded",
        )

    def _add(self, name: str, ids: list[int], pooled: PooledInput = _PLAIN) -> None:
        if len(ids) <= pooled.skip:
            raise bad(name, "has no tokens")
        self._validator.check_in_vocabulary(name, ids)
        self._tokens += len(ids)
        if self._tokens > MOST_TOKENS:
            problem = f"takes the request over the limit of {MOST_TOKENS} tokens"
            raise bad(name, f"{problem}; send fewer inputs at a time")
        self._prompts.append(ids)
        self._pooled.append(pooled)


def _length_limit(fields: InputFields, validator: Validator) -> tuple[bool, int]:
    """Whether a longer input is cut, and how many tokens one may have."""
    context = validator.card.max_model_len
    asked = fields.truncate_prompt_tokens
    if asked is None:
        return or_default(fields.truncate, validator.settings.auto_truncate), context
    if asked == 0 or asked > context:
        problem = f"must be from 1 to the model's length of {context}, or -1 for that length"
        raise bad("truncate_prompt_tokens", problem)
    return True, context if asked == -1 else asked


def _for_each(queries: list[str], documents: list[str]) -> list[str]:
    return queries * len(documents) if len(queries) == 1 else queries
