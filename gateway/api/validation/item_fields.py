"""What the bodies of /v1/responses and /v1/messages share. Both ask for one answer, as items."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from gateway.api.validation import constraints
from gateway.api.validation.bodies import bad, unsupported
from gateway.api.validation.constraints import Constraint
from gateway.api.validation.conversation import Turn
from gateway.api.validation.fields import V1Fields
from gateway.api.validation.unknown_fields import (
    ANYWHERE,
    IN_CONVERSATIONS,
    UnsupportedFields,
    all_of,
)

T = TypeVar("T")

_ONLY_ON_CHAT = "use /v1/chat/completions"
UNSUPPORTED_WITH_ITEMS: UnsupportedFields = {
    **ANYWHERE,
    **IN_CONVERSATIONS,
    **all_of("add_special_tokens continue_final_message logprobs top_logprobs", _ONLY_ON_CHAT),
    **all_of("add_generation_prompt include_reasoning", _ONLY_ON_CHAT, (True,)),
}


class ItemFields(V1Fields):
    chat_template_kwargs: dict[str, Any] | None = None

    def refuse_chats_fields(self) -> None:
        if self.n not in (None, 1):
            raise unsupported("n", _ONLY_ON_CHAT)
        if self.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", _ONLY_ON_CHAT)

    def format_beside(self, own: Constraint) -> Constraint:
        """The dialect's own format, or else that of `structured_outputs`."""
        other = constraints.of_format(None, self.structured_outputs)
        if own.grammar and other.grammar:
            raise bad("structured_outputs", f"give either this or {own.param}")
        return own if own.grammar else other


def required(value: T | None, param: str) -> T:
    """For a field that only some types of an item have."""
    if value is None:
        raise bad(param, "Field required")
    return value


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
) -> dict[str, Any]:
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict,
    }
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


@dataclass(slots=True)
class _Draft:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str | None = None
    ends_with_text: bool = False

    def as_turn(self) -> Turn:
        text = "".join(self.texts)
        if self.role != "assistant":
            return {"role": self.role, "content": text, "tool_call_id": self.call_id}
        return {
            "role": self.role,
            "content": None if self.calls and not text else text,
            "reasoning_content": "\n".join(self.thoughts) or None,
            "tool_calls": self.calls,
        }


class TurnsBuilder:
    """Gathers items into turns. Neighbours with one role make one turn, up to `begin_turn`."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._open_role: str | None = None  # of the last turn, while items may join it

    def begin_turn(self) -> None:
        """Two messages are two turns, as on chat, even if they have one role."""
        self._open_role = None

    def add_text(self, role: str, text: str) -> None:
        """Neighbouring texts get a line each, as on chat.

        Those around a thought or a call are one answer as the model wrote it, and get no break.
        """
        draft = self._draft_of(role)
        if draft.ends_with_text:
            draft.texts.append("\n")
        draft.texts.append(text)
        draft.ends_with_text = True

    def add_thought(self, text: str) -> None:
        if text:
            draft = self._draft_of("assistant")
            draft.thoughts.append(text)
            draft.ends_with_text = False

    def add_call(self, call: dict[str, Any]) -> None:
        draft = self._draft_of("assistant")
        draft.calls.append(call)
        draft.ends_with_text = False

    def add_result(self, call_id: str, text: str, *, is_error: bool = False) -> None:
        # No template has a field for a failure.
        text = f"Error: {text}" if is_error else text
        self._drafts.append(_Draft("tool", [text], call_id=call_id))
        self._open_role = None

    def turns(self) -> list[Turn]:
        return [draft.as_turn() for draft in self._drafts]

    def _draft_of(self, role: str) -> _Draft:
        if self._open_role != role:
            self._drafts.append(_Draft(role))
            self._open_role = role
        return self._drafts[-1]
